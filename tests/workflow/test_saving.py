"""Saved objects come back with the same outputs, and any other file is diagnosed."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

import flowqmc as fq
from flowqmc.storage import codec, records
from flowqmc.storage import format as stored
from flowqmc.storage.checkpoint_classes import CHECKPOINT_CLASSES
from flowqmc.storage.schema import PARTS

from . import write_version_1 as samples

IN_ANOTHER_PROCESS = """
import json, pathlib, sys
from write_version_1 import load, outputs
print(json.dumps(outputs(load(pathlib.Path(sys.argv[1])))))
"""


@pytest.fixture
def path(unbroken, tmp_path):
    unbroken.save(tmp_path / "result.fq")
    return tmp_path / "result.fq"


def rewrite(path, change):
    """Edit the document in a file, and keep its checksum right."""
    arrays = safetensors.numpy.load_file(path)
    with safe_open(path, "numpy") as file:
        document = json.loads(file.metadata()["flowqmc"])
    change(document)
    document["sha256"] = codec.checksum(document["value"], arrays)
    path.write_bytes(safetensors.numpy.save(arrays, {"flowqmc": json.dumps(document)}))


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
