"""The parts of a saved file, and the classes that hold them in this release.

The names of parts and of their entries are the format. The classes and attributes are not: to
rename or move one, change its line here. Adding, dropping or renaming a part or an entry changes
the format, and older files then need a step in their migration.
"""

from collections.abc import Mapping


class Part:
    """A kind of record.

    Args:
        holder: the path of its class within flowqmc.
        entries: separated by spaces, each `entry`, or `entry=attribute` where the two differ.
    """

    def __init__(self, holder: str, entries: str) -> None:
        self.holder = holder
        names = (word.split("=") for word in entries.split())
        self.attribute_of = {name[0]: name[-1] for name in names}


_TRIANGULAR = (
    "centre factor inverse_factor log_volume offset coupling uncoupling "
    "log_scale shift skew power radial"
)

PARTS: Mapping[str, Part] = {
    # Results
    "result": Part(
        "integration.result.Result",
        "estimate layout diagnostics stop_reason n_evaluations transport seed "
        "points=flat_points point_layout log_weights point_replicates mode_shares",
    ),
    "estimate": Part(
        "estimation.estimate.Estimate",
        "mean stderr integral integral_stderr log_evidence log_evidence_stderr replicate_means "
        "replicate_log_evidence spread relative_integral_stderr hits precision effective_size "
        "weight_tail output_tail may_be_zero",
    ),
    "tail": Part("estimation.tails.Tail", "k reach top_share"),
    "layout": Part("targets.outputs.Layout", "keys shapes names stem"),
    "diagnostics": Part(
        "estimation.verdict.Diagnostics",
        "reasons n replicates ess ess_share pareto_k output_pareto_k folded_share "
        "convergence_rate uncovered_mass smallest_basin invalid_points bounded_outputs history "
        "evidence_notes",
    ),
    "level": Part("estimation.verdict.Level", "n error log_evidence_error"),
    # Transports
    "transport": Part("maps.transport.Transport", "mixture strata point_set cuts report balanced"),
    "multilevel_transport": Part(
        "maps.transport.MultilevelTransport",
        "mixture strata point_set cuts report balanced locals",
    ),
    "local_map": Part(
        "maps.conditional.local_map.LocalMap",
        "globals=shared locals=local band centre spreads slopes scales factor is_shaped "
        "temperatures step gradients misses_mass",
    ),
    "band": Part("maps.conditional.band.Band", "mask colours"),
    "sketched_band": Part(
        "maps.conditional.band.SketchedBand", "mask colours probes decoder examples"
    ),
    "stratum": Part("maps.transport.Stratum", "base depth flow"),
    "fit_report": Part(
        "maps.transport.FitReport",
        "fingerprint modes mode_points smallest_basin searched settled mass_at_bounds",
    ),
    "base": Part("maps.base.Base", "kind scale tail"),
    "mixture": Part("maps.mixture.Mixture", "components log_masses"),
    "triangular_map": Part("maps.triangular.Triangular", _TRIANGULAR),
    "flattened_map": Part("maps.flattened.Flattened", f"{_TRIANGULAR} inner walls"),
    "soft_walls": Part("maps.flattened.SoftWalls", "intervals half_lines widths"),
    "latent_flow": Part("maps.latent_flow.LatentFlow", "steps matrix offset active"),
    "discrete_map": Part("fields.discrete.DiscreteMap", "field times stepper untied"),
    # Flows
    "flow": Part("density.flow.Flow", "solver coordinates noise_scale history"),
    "solver": Part("density.solver.Solver", "field steps stepper context"),
    "coordinates": Part("density.coordinates.Coordinates", "box warp shift factor"),
    "box": Part("maps.box.Box", "lower upper"),
    "warp": Part("density.warp.Warp", "centre bend mean sd"),
    "training_history": Part(
        "fields.descent.History", "steps loss validation_loss best_step best_validation_loss"
    ),
    # Conditional flows
    "conditional_flow": Part(
        "density.conditional.ConditionalFlow", "template gaussian network novelty dropped"
    ),
    "conditional_gaussian": Part(
        "density.gaussian.ConditionalGaussian", "scaler regression linear network"
    ),
    "context_scaler": Part("density.context.ContextScaler", "shape columns warp"),
    "regression": Part("density.regression.Regression", "intercept slopes factor directions"),
    "novelty_check": Part("density.novelty.NoveltyCheck", "references limits"),
    # Networks
    "linear": Part("fields.networks.Linear", "weight bias"),
    "bounded_field": Part("fitting.flow_fit._Bounded", "field"),
    "ridge_network": Part(
        "fields.ridge.RidgeNetwork", "inward outward slopes offsets heights drift"
    ),
    "residual_network": Part(
        "fields.networks.ResidualNetwork", "first blocks last frequencies bound"
    ),
    "residual_block": Part("fields.networks._Block", "inner outer"),
    "gated_network": Part("fields.gated.GatedNetwork", "first blocks last"),
    "gated_block": Part("fields.gated._GatedBlock", "inner outer shift gate"),
    "encoder": Part("fields.gated.Encoder", "first blocks"),
    "context_network": Part("density.conditional.ContextNetwork", "embedding encoder"),
    "gaussian_network": Part("density.gaussian.GaussianNetwork", "embedding encoder head dim"),
    "projection_embedding": Part("fields.gated.ProjectionEmbedding", "basis encoder"),
    "prediction_embedding": Part("density.gaussian.Predictions", "dim"),
    "bottleneck_embedding": Part("density.gaussian.Bottleneck", "correction to_residual"),
}
