"""Saved objects come back with the same outputs, and any other file is diagnosed.

After a deliberate change to the schema, `python -m tests.workflow.test_saving` stores its listing.
"""

import dataclasses
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open
from typer.testing import CliRunner

import flowqmc as fq
from flowqmc.cli import app
from flowqmc.storage import codec, records, version_1
from flowqmc.storage import format as stored
from flowqmc.storage.checkpoint_classes import CHECKPOINT_CLASSES
from flowqmc.storage.schema import PARTS

from . import write_version_1 as samples

LISTING = Path(__file__).parent / "version_2" / "schema.txt"
RECORDED = sorted(path.stem for path in samples.FOLDER.glob("*_*.fq"))
IN_ANOTHER_PROCESS = """
import json, pathlib, sys
from write_version_1 import load, outputs
print(json.dumps(outputs(load(pathlib.Path(sys.argv[1])))))
"""


@pytest.fixture
def path(unbroken, tmp_path):
    unbroken.save(tmp_path / "result.fq")
    return tmp_path / "result.fq"


def document_in(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["flowqmc"])


def parts_in(path):
    """The (name, entries) of every record in a file of the present version."""
    found = []

    def note(node):
        if "part" in node:
            found.append((node["part"], node["fields"]))
        return node

    json.loads(json.dumps(document_in(path)["value"]), object_hook=note)
    return found


def old(name):
    """The object in a file of version 1. The user's networks come with other weights."""
    return fq.load(samples.FOLDER / f"{name}.fq", modules=samples.own_modules(2))


def leaves(tree):
    return {jax.tree_util.keystr(key): leaf for key, leaf in jax.tree.leaves_with_path(tree)}


def listing():
    lines = (f"{name}: {' '.join(sorted(PARTS[name].attribute_of))}\n" for name in sorted(PARTS))
    return "".join(lines)


def rewrite(path, change):
    """Edit the document in a file, and keep its checksum right."""
    arrays, document = safetensors.numpy.load_file(path), document_in(path)
    change(document)
    document["sha256"] = codec.checksum(document["value"], arrays)
    path.write_bytes(safetensors.numpy.save(arrays, {"flowqmc": json.dumps(document)}))


@pytest.mark.slow
def test_every_kind_gives_the_same_outputs_in_another_process(tmp_path):
    objects = samples.fitted()
    samples.save(objects, tmp_path)
    command = [sys.executable, "-c", IN_ANOTHER_PROCESS, tmp_path]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent)
    assert json.loads(printed) == samples.outputs(objects)

    objects["result"].transport.save(tmp_path / "transport.fq")
    transports = objects["result"].transport, fq.load(tmp_path / "transport.fq")
    first, second = (fq.integrate(samples.TARGET, n=64, transport=t) for t in transports)
    assert second.log_evidence == first.log_evidence


def test_files_of_version_1_still_load():
    expected = json.loads((samples.FOLDER / "outputs.json").read_text())
    for name, values in samples.outputs(samples.load(samples.FOLDER)).items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", RECORDED)
def test_a_file_of_version_1_gives_what_it_gave_and_can_be_saved_again(name, tmp_path):
    assert document_in(samples.FOLDER / f"{name}.fq")["version"] == 1
    seen = samples.observed(value := old(name))
    expected = json.loads((samples.FOLDER / f"{name}.json").read_text())
    # Networks run in float32, and these results have none.
    rel, small = (1e-9, 1e-12) if isinstance(value, fq.Result) else (1e-4, 1e-4)
    assert leaves(seen) == {
        key: pytest.approx(leaf, rel, small, nan_ok=True) if isinstance(leaf, float) else leaf
        for key, leaf in leaves(expected).items()
    }

    value.save(path := tmp_path / "again.fq")
    assert document_in(path)["version"] == 2
    again = fq.load(path, modules=samples.own_modules(3))
    assert codec.digest(again) == codec.digest(value)
    assert repr(again) == repr(value)
    assert json.dumps(samples.observed(again)) == json.dumps(seen)


@pytest.mark.parametrize("name", [n for n in RECORDED if n.startswith(("result", "transport"))])
def test_a_transport_of_version_1_still_integrates(name):
    value, (target, f, exact) = old(name), samples.problem(name)
    transport = value.transport if isinstance(value, fq.Result) else value
    result = fq.integrate(target, f, n=1024, transport=transport)
    assert abs(result.integral - exact) < 5 * result.integral_stderr
    assert result.integral_stderr < 0.01 * abs(exact)


def test_the_files_of_version_1_hold_every_class_and_every_form(tmp_path):
    parts = []
    for name in RECORDED:
        old(name).save(tmp_path / "again.fq")
        parts += parts_in(tmp_path / "again.fq")
    assert {name for name, _ in parts} >= set(version_1._PART_OF_CLASS.values())
    filled = {(name, key) for name, fields in parts for key in fields if fields[key] is not None}
    assert filled >= {("triangular_map", key) for key in ("skew", "power", "radial")}
    assert filled >= {("layout", "keys"), ("layout", "names"), ("stratum", "flow")}
    assert any(len(fields["strata"]["tuple"]) > 1 for name, fields in parts if name == "transport")
    assert old("result_periodic").transport.cuts.any()


def test_the_fit_report_of_version_1_is_kept(tmp_path):
    source, path = samples.FOLDER / "transport_bare.fq", tmp_path / "again.fq"
    fq.load(source).save(path)
    before = document_in(source)["value"]["fields"]["survey"]["fields"]
    after = document_in(path)["value"]["fields"]["report"]["fields"]
    np.testing.assert_array_equal(
        safetensors.numpy.load_file(path)[after["fingerprint"]["numpy"]],
        safetensors.numpy.load_file(source)[before["signature"]["numpy"]],
    )
    assert all(after[name] == before[name] for name in before.keys() & after.keys())


def test_the_notes_of_version_1_still_name_the_columns():
    arguments = ["sample", str(samples.FOLDER / "posterior_command.fq"), "--given", "age=0.4"]
    header, *rows = CliRunner().invoke(app, [*arguments, "-n", "2"]).stdout.splitlines()
    expected = json.loads((samples.FOLDER / "posterior_command.json").read_text())["given"]
    assert header == "height,mass"
    np.testing.assert_allclose(np.loadtxt(rows, delimiter=","), expected["sample"], atol=1e-4)


def test_the_migration_can_add_and_drop_entries(monkeypatch):
    monkeypatch.setitem(version_1._ADDED, "tail", {"size": 0})
    monkeypatch.setitem(version_1._DROPPED, "tail", ("reach", "top_share"))
    tree, _ = version_1.migrate([{"class": "Tail", "fields": {"k": 0.5, "reach": 2.0}}], {})
    assert tree == [{"part": "tail", "fields": {"k": 0.5, "size": 0}}]


def test_a_checkpoint_of_version_1_is_refused_and_left_alone(unbroken, tmp_path):
    path = Path(shutil.copy(samples.FOLDER / "run.checkpoint", tmp_path))
    with pytest.raises(fq.FileFormatError, match=r"checkpoint of another version.*format 1"):
        fq.integrate(samples.TARGET, n=32, replicates=8, checkpoint=path)
    with pytest.raises(fq.FileFormatError, match="is a checkpoint"):
        fq.load(path)
    with pytest.raises(FileExistsError):
        unbroken.save(path)
    assert path.read_bytes() == (samples.FOLDER / "run.checkpoint").read_bytes()


def test_the_format_has_not_changed_unnoticed():
    """Once a version is released, a change here needs a new one, with a migration."""
    assert listing() == LISTING.read_text()
    assert LISTING.parent.name == f"version_{stored.VERSION}"
    assert not [name for name in listing().split() if name.startswith("_")]


def test_the_mean_is_where_programs_for_version_1_look(unbroken, path):
    document = document_in(path)
    name = document["value"]["fields"]["estimate"]["fields"]["mean"]["numpy"]
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)[name], unbroken.mean)
    assert document["kind"] == "Result"


def test_only_a_checkpoint_holds_classes_outside_the_schema(unbroken, tmp_path):
    cls = records.class_at(CHECKPOINT_CLASSES[0])
    record = records.instance(cls, dict.fromkeys(records.field_names(cls)))
    with pytest.raises(TypeError, match="cannot be saved"):
        dataclasses.replace(unbroken, seed=record).save(tmp_path / "result.fq")
    stored.write(tmp_path / "run", record)
    assert codec.digest(stored.read(tmp_path / "run").value) == codec.digest(record)


@pytest.mark.parametrize("name", PARTS)
def test_the_schema_knows_every_field_of_its_classes(name):
    cls = records.class_at(PARTS[name].holder)
    assert records.path_of(cls) == PARTS[name].holder
    assert sorted(PARTS[name].attribute_of.values()) == sorted(records.field_names(cls))


@pytest.mark.parametrize("holder", CHECKPOINT_CLASSES)
def test_every_class_of_a_checkpoint_exists_outside_the_schema(holder):
    cls = records.class_at(holder)
    assert records.path_of(cls) == holder
    assert dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")
    assert holder not in [part.holder for part in PARTS.values()]


def test_values_keep_their_types_and_their_order_in_memory():
    with jax.enable_x64(True):
        wide = jax.numpy.array([0.1])
    column_major = np.arange(6.0).reshape(2, 3).T
    value = {1: (np.float32(0.1), -np.inf, True), "a": [column_major, np.empty((0, 2)), wide]}
    tree, arrays = codec.encode(value)
    again = codec.decode(json.loads(json.dumps(tree, allow_nan=False)), arrays)
    assert repr(again) == repr(value)
    assert again["a"][0].flags.f_contiguous


def test_a_network_of_the_users_own_needs_its_code_supplied(tmp_path):
    def network(seed, width=8):
        return eqx.nn.MLP(2, 2, width, 1, jax.nn.tanh, key=jax.random.key(seed))

    flow = fq.load(samples.FOLDER / "flow.fq")
    flow = dataclasses.replace(flow, solver=dataclasses.replace(flow.solver, field=network(0)))
    flow.save(path := tmp_path / "flow.fq")
    for modules in [], [network(1, width=9)]:
        with pytest.raises(ValueError, match=r"your own MLP.*modules="):
            fq.load(path, modules=modules)
    assert eqx.tree_equal(fq.load(path, modules=[network(1)]).solver.field, network(0))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:20], "cut short"),
        (lambda data: data[:500], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged: its checksum"),
        (lambda data: b"a,b\n1,2\n", "not a flowqmc file"),
        (lambda data: pickle.dumps({"a": 1}), "not a flowqmc file"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "not a flowqmc file"),
    ],
)
def test_a_spoiled_file_is_diagnosed(path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(fq.FileFormatError, match=message):
        fq.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    rewrite(path, lambda document: document.update(version=stored.VERSION + 1))
    with pytest.raises(fq.FileFormatError, match="newer version"):
        fq.load(path)


@pytest.mark.parametrize("name", ["builtins.print", "Target", "flowqmc.cli.main"])
@pytest.mark.parametrize(
    ("header", "key", "message"),
    [
        ({}, "part", "not one of the format's parts"),
        ({}, "class", "unknown node"),
        ({"version": 1}, "class", "not one of flowqmc's classes"),
        ({"kind": "Checkpoint"}, "class", "checkpoint of another version"),
    ],
)
def test_a_file_can_name_only_what_is_listed(path, header, key, message, name):
    rewrite(path, lambda document: document.update(header, value={key: name, "fields": {}}))
    with pytest.raises(fq.FileFormatError, match=message):
        fq.load(path)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["value"]["fields"].update(colour=1), "result has the unknown entry 'colour'"),
        (lambda d: d["value"]["fields"].pop("seed"), "result lacks the entry 'seed'"),
        (lambda d: d.update(value=d["value"]["fields"]["layout"]), "does not hold a Result"),
        (lambda d: d.update(version=0), "no format 0"),
    ],
)
def test_a_file_that_departs_from_the_schema_is_diagnosed(path, version, change, message):
    if version == 1:
        shutil.copy(samples.FOLDER / "result.fq", path)
    rewrite(path, change)
    with pytest.raises(fq.FileFormatError, match=message):
        fq.load(path)


def test_saving_replaces_only_saved_objects_and_only_whole(unbroken, path, monkeypatch):
    notes = path.with_name("notes.txt")
    notes.write_text("mine")
    with pytest.raises(FileExistsError, match="not a saved object"):
        unbroken.save(notes)
    assert notes.read_text() == "mine"

    def full_disk(descriptor):
        raise OSError("no space left")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):  # noqa: PT012
        patch.setattr(os, "fsync", full_disk)
        unbroken.transport.save(path)
    assert repr(fq.load(path)) == repr(unbroken)
    assert set(path.parent.iterdir()) == {notes, path}
    unbroken.transport.save(path)
    assert isinstance(fq.load(path), fq.Transport)


if __name__ == "__main__":
    LISTING.write_text(listing())
