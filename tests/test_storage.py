"""Saving, loading and copying."""

import base64
import copy
import hashlib
import pickle
import re
import threading
import types
import warnings
import zlib
from pathlib import Path
from xml.dom import minidom

import numpy as np
import openmm
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from openmm import OpenMMException, XmlSerializer

from harness import (
    CUDA,
    REFERENCE,
    TWO_POINTS,
    Network,
    assert_matches,
    assert_same,
    energy_of,
    points,
    results_of,
    run_python,
    system_of,
    well,
)
from openmmtorchop import TorchOpForce, allow_embedded_models, register, unregister

COPIERS = {
    "xml": lambda thing: XmlSerializer.deserialize(XmlSerializer.serialize(thing)),
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
    "deepcopy": copy.deepcopy,
    "clone": XmlSerializer.clone,
}


def settings_of(force):
    parameters = range(force.getNumGlobalParameters())
    derivatives = range(force.getNumEnergyParameterDerivatives())
    return (
        force.getOperatorName(),
        force.getName(),
        force.getForceGroup(),
        force.usesPeriodicBoundaryConditions(),
        force.getEmbedModel(),
        force.getParticles(),
        [force.getGlobalParameterName(i) for i in parameters],
        [force.getGlobalParameterDefaultValue(i) for i in parameters],
        [force.getEnergyParameterDerivativeName(i) for i in derivatives],
    )


def with_attribute(xml, name, value):
    changed, count = re.subn(rf' {name}="[^"]*"', f' {name}="{value}"', xml)
    assert count == 1
    return changed


def with_payload(xml, data, size=None):
    """Swap the payload for another, with a checksum that fits."""
    xml = with_attribute(xml, "data", base64.b64encode(data).decode())
    xml = with_attribute(xml, "sha256", hashlib.sha256(data).hexdigest())
    return xml if size is None else with_attribute(xml, "size", size)


NAMES = st.text("abλ_ .", min_size=1, max_size=6)


@pytest.mark.parametrize("how", COPIERS)
def test_every_setting_survives(force_of, how):
    @settings(max_examples=25)
    @given(
        particles=st.lists(st.integers(0, 5), unique=True),
        parameters=st.dictionaries(
            NAMES, st.floats(-1e30, 1e30, allow_subnormal=False), max_size=3
        ),
        label=NAMES,
        group=st.integers(0, 31),
        flags=st.tuples(st.booleans(), st.booleans()),
        options=st.fixed_dictionaries(
            {
                "length_unit": st.sampled_from(["nm", "bohr"]),
                "energy_unit": st.sampled_from(["eV", "kcal/mol"]),
                "energy_offset": st.floats(-1e6, 1e6),
                "dtype": st.sampled_from([None, torch.float32]),
                "cutoff": st.floats(1, 9),
                "compile": st.sampled_from([False, "auto"]),
            }
        ),
    )
    def check(particles, parameters, label, group, flags, options):
        def model(x, neighbors):
            return well(x) + well(neighbors.vectors)

        force = force_of(
            model, particles=particles, parameters=parameters, periodic=flags[0], **options
        )
        force.setEmbedModel(flags[1])
        force.setName(label)
        force.setForceGroup(group)
        for name in list(parameters)[::-2]:
            force.addEnergyParameterDerivative(name)
        twin = COPIERS[how](force)
        assert type(twin) is TorchOpForce
        assert settings_of(twin) == settings_of(force)
        system = system_of(6, force, box=8)
        systems = [system, system_of(6, twin, box=8), COPIERS[how](system)]
        assert settings_of(systems[2].getForces()[0]) == settings_of(force)
        contexts = [REFERENCE.context(each, points(6)) for each in systems]
        for each, context in zip(systems, contexts, strict=True):
            assert_same(results_of(context), results_of(contexts[0]), 0)
            assert each.getForce(0).getExecutionInfo(context) == force.getExecutionInfo(contexts[0])

    check()


@pytest.mark.parametrize("how", COPIERS)
def test_copies_take_the_current_weights_and_keep_them(route, force_of, how):
    """Scenario 32."""
    model = Network(0)
    system = system_of(4, force_of(lambda x: model(x)))
    model.load_state_dict(Network(1).state_dict())
    twin = COPIERS[how](system)
    model.load_state_dict(Network(2).state_dict())
    assert_matches(route.context(twin, points(4)), Network(1))
    assert_matches(route.context(system, points(4)), Network(2))


def test_deep_copy_shares_no_arrays_or_settings(force_of):
    class Model:
        def __init__(self):
            self.k, self.settings = np.ones(1), types.SimpleNamespace(scale=1.0)

        def __call__(self, x):
            return float(self.k[0]) * self.settings.scale * well(x)

    model = Model()
    twin = copy.deepcopy(force_of(model))
    model.k[0] = model.settings.scale = 5
    assert energy_of(REFERENCE.evaluating(twin, TWO_POINTS)) == 14


def test_name_that_is_gone(force_of):
    force = force_of(well)
    context = REFERENCE.evaluating(force, TWO_POINTS)
    unregister(force.getOperatorName())
    with pytest.warns(UserWarning, match="is not registered, so it is saved by name only"):
        XmlSerializer.serialize(context.getSystem())
    with pytest.raises(OpenMMException, match="unknown operator"):
        context.reinitialize(preserveState=True)
    assert energy_of(context) == 14


def test_one_name_with_two_sets_of_weights(route):
    """Scenario 31."""
    files = []
    for seed in (1, 2, 3):
        system = system_of(4, TorchOpForce(register("shared", Network(seed), replace=True)))
        files.append(XmlSerializer.serialize(system))
    live = route.context(system, points(4))
    loaded = [XmlSerializer.deserialize(xml) for xml in files[:2]]
    for seed, each in zip((1, 2, 3), [*loaded, system], strict=True):
        assert_matches(route.context(each, points(4)), Network(seed))
    assert_matches(live, Network(3))
    unregister("shared")

    force = loaded[0].getForce(0)
    context = route.context(loaded[0], points(4))
    force.getModel().load_state_dict(Network(4).state_dict())
    force.updateParametersInContext(context)
    assert_matches(context, Network(4))


def test_loading_leaves_live_classes_alone(force_of):
    class Local:
        factor = 1.0

        def __call__(self, x):
            return self.factor * well(x)

    force = force_of(Local())
    xml = XmlSerializer.serialize(force)
    Local.factor = 2.0
    loaded = XmlSerializer.deserialize(xml)
    assert [energy_of(REFERENCE.evaluating(f, TWO_POINTS)) for f in (loaded, force)] == [14, 28]


def test_run_continues_in_a_process_that_imports_only_openmm(route, tmp_path):
    """Scenario 30."""
    (tmp_path / "elsewhere").mkdir()
    start = f"""
        properties = {{"Precision": "mixed"}} if {bool(route.precision)} else {{}}
        platform = openmm.Platform.getPlatformByName("{route.name}")
        integrator = openmm.VerletIntegrator(0.005)
        context = openmm.Context(system, integrator, platform, properties)"""
    finish = """
        integrator.step(50)
        print(*context.getState(positions=True).getPositions(asNumpy=True)._value.ravel())"""
    first = run_python(
        f"""
        from harness import *
        from openmmtorchop import *
        STIFFNESS = torch.tensor(3.0)
        squash = lambda x: STIFFNESS * x.tanh()
        class Mine(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(3, 3)
            def forward(self, x):
                return squash(self.layer(x)).square().sum()
        model = Mine().to("{"cuda" if route.is_cuda else "cpu"}")
        system = system_of(4, TorchOpForce(register("mine", model, compile=False, device="cpu")))
        {start}
        context.setPositions(points(4))
        integrator.step(50)
        open("system.xml", "w").write(openmm.XmlSerializer.serialize(system))
        open("state.chk", "wb").write(context.createCheckpoint()){finish}
        """,
        tmp_path,
    )
    second = run_python(
        f"""
        import sys, openmm
        assert "torch" not in sys.modules
        system = openmm.XmlSerializer.deserialize(open("../system.xml").read())
        assert type(system.getForce(0)).__name__ == "TorchOpForce"
        {start}
        context.loadCheckpoint(open("../state.chk", "rb").read()){finish}
        """,
        tmp_path / "elsewhere",
    )
    expected = np.array(first.split(), float)
    assert np.abs(expected - points(4).ravel()).max() > 1e-3
    np.testing.assert_allclose(np.array(second.split(), float), expected, atol=1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"device": "cuda", "cuda_graph": True}], ids=str)
def test_saved_from_a_gpu_loads_without_one(force_of, tmp_path, options):
    system = system_of(4, force_of(Network().cuda(), **options))
    assert_matches(CUDA.context(system, points(4)), Network())
    (tmp_path / "system.pkl").write_bytes(pickle.dumps(system))
    output = run_python(
        """
        import pickle
        from harness import *
        system = pickle.load(open("system.pkl", "rb"))
        assert_matches(REFERENCE.context(system, points(4)), Network())
        print(torch.cuda.is_available())
        """,
        tmp_path,
        CUDA_VISIBLE_DEVICES="",
    )
    assert output == "False"


def test_model_that_cannot_be_pickled(route, force_of, tmp_path):
    """Scenario 33."""
    model = Network()
    model.lock = threading.Lock()
    force = force_of(model)
    system = system_of(4, force)
    with warnings.catch_warnings(action="error", category=UserWarning):
        twin = copy.deepcopy(system)
    assert_matches(route.context(twin, points(4)), Network())
    advice = f"register('{force.getOperatorName()}'"
    with pytest.warns(UserWarning, match=f"cannot be pickled.*lock.*{re.escape(advice)}"):
        (tmp_path / "system.xml").write_text(XmlSerializer.serialize(system))
    output = run_python(
        f"""
        from harness import *
        try:
            openmm.XmlSerializer.deserialize(open("system.xml").read())
        except openmm.OpenMMException as error:
            print(error)
        from openmmtorchop import register
        {advice}, Network())
        system = openmm.XmlSerializer.deserialize(open("system.xml").read())
        assert_matches(REFERENCE.context(system, points(4)), Network())
        """,
        tmp_path,
    )
    assert advice in output


def test_by_name(force_of):
    force = force_of(well)
    force.setEmbedModel(False)
    xml = XmlSerializer.serialize(force)
    assert "<Model/>" in xml
    unregister(force.getOperatorName())
    with pytest.raises(OpenMMException, match=f"unknown operator.*{force.getOperatorName()}"):
        XmlSerializer.deserialize(xml)
    register(force.getOperatorName(), lambda x: 2 * well(x))
    assert energy_of(REFERENCE.evaluating(XmlSerializer.deserialize(xml), TWO_POINTS)) == 28


class Marks:
    """Leaves a file behind when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __call__(self, x):
        return well(x)

    def __setstate__(self, state):
        state["path"].touch()


@pytest.mark.parametrize("switch", ["function", "0", "nein"])
def test_embedded_models_can_be_refused(force_of, tmp_path, monkeypatch, switch):
    force = force_of(Marks(tmp_path / "ran"))
    xml = XmlSerializer.serialize(force)
    try:
        if switch == "function":
            allow_embedded_models(False)
        else:
            monkeypatch.setenv("OPENMM_TORCHOP_ALLOW_EMBEDDED_MODELS", switch)
        with pytest.raises(OpenMMException, match="runs code when loaded"):
            XmlSerializer.deserialize(xml)
        force.setEmbedModel(False)
        for twin in (copy.deepcopy(force), COPIERS["xml"](force)):
            assert energy_of(REFERENCE.evaluating(twin, TWO_POINTS)) == 14
        assert not (tmp_path / "ran").exists()
    finally:
        allow_embedded_models(True)
        monkeypatch.undo()
    XmlSerializer.deserialize(xml)
    assert (tmp_path / "ran").exists()


def payload_of(xml):
    return base64.b64decode(re.search(' data="([^"]*)"', xml)[1])


def with_missing_module(xml):
    data = zlib.decompress(payload_of(xml)).replace(b"harness", b"nowhere")
    return with_payload(xml, zlib.compress(data))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_missing_module, "cannot be unpickled: ModuleNotFoundError.*nowhere"),
        (lambda x: with_attribute(x, "data", "AAAA"), "truncated or altered"),
        (lambda x: with_attribute(x, "data", "A"), "damaged"),
        (lambda x: x[: len(x) // 2], "truncated or damaged at line 6, near '<Model"),
        (lambda x: x[: x.index("</Force>") + 3], "truncated or damaged"),
        (lambda x: x[: x.index("</Force>")], "truncated or damaged"),
        (lambda x: with_payload(x, payload_of(x)[:-50]), "truncated"),
        (lambda x: with_payload(x, zlib.compress(b"junk"), 4), "cannot be unpickled"),
        (lambda x: with_attribute(x, "size", 10**12), "the limit is 1,500,000,000"),
        (lambda x: x.replace('version="1"', 'version="2"'), "format version 2.*Upgrade"),
        (lambda x: with_attribute(x, "forceGroup", "1x"), "'1x' is not a valid forceGroup"),
        (lambda x: with_attribute(x, "lengthUnit", "-1"), "length_unit must be positive"),
        (
            lambda x: with_attribute(with_attribute(x, "python", "3.9"), "bytecode", 1),
            "compiled by Python 3.9",
        ),
    ],
)
def test_damaged_files(force_of, damage, message):
    """Scenario 34."""
    xml = XmlSerializer.serialize(force_of(Network()))
    with pytest.raises(OpenMMException, match=message):
        XmlSerializer.deserialize(damage(xml))


def test_random_damage_is_an_error_or_leaves_the_model_whole(force_of):
    xml = XmlSerializer.serialize(force_of(Network(), particles=[1, 0], parameters={"k": 1}))
    payload = range(*re.search(' data="([^"]*)"', xml).span(1))
    elsewhere = [index for index in range(len(xml)) if index not in payload]
    outcomes = set()

    @settings(max_examples=600)
    @given(
        st.sampled_from(payload) | st.sampled_from(elsewhere),
        st.sampled_from([0, 1, 1, 1, 5, 50]),
        st.text('aZ09<>/"= -.', max_size=2),
    )
    def check(start, length, text):
        try:
            force = XmlSerializer.deserialize(xml[:start] + text + xml[start + length :])
        except (OpenMMException, ValueError):
            outcomes.add("refused")
            return
        outcomes.add("loaded")
        torch.testing.assert_close(force.getModel().state_dict(), Network().state_dict())

    check()
    assert outcomes == {"refused", "loaded"}


def test_payload_that_expands_without_end(force_of, tmp_path):
    packer = zlib.compressobj(9)
    block = packer.compress(bytes(2**24)) + packer.flush(zlib.Z_FULL_FLUSH)
    repeatable = packer.compress(bytes(2**24)) + packer.flush(zlib.Z_FULL_FLUSH)
    xml = with_payload(XmlSerializer.serialize(force_of(well)), block + repeatable * 500)
    (tmp_path / "honest.xml").write_text(with_attribute(xml, "size", 501 * 2**24))
    (tmp_path / "lying.xml").write_text(xml)
    output = run_python(
        """
        import resource, psutil, openmm, openmmtorchop
        cap = psutil.Process().memory_info().vms + 2**28
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for name in ("honest.xml", "lying.xml"):
            try:
                openmm.XmlSerializer.deserialize(open(name).read())
            except openmm.OpenMMException as error:
                print(error)
        """,
        tmp_path,
    )
    assert "the limit is" in output
    assert "expands past its stated size" in output


@pytest.mark.parametrize(
    "reformat",
    [
        lambda xml: xml.replace("\n", "\r\n"),
        lambda xml: "\ufeff" + xml,
        lambda xml: minidom.parseString(xml).toprettyxml(indent="    "),
        lambda xml: re.sub(r">\s+<", "><", xml),
        lambda xml: re.sub(r'(?<= data=")[^"]*', lambda m: re.sub("(.{76})", "\\1\n  ", m[0]), xml),
    ],
    ids=["crlf", "bom", "indented", "one line", "wrapped"],
)
def test_reformatted_xml(force_of, reformat):
    xml = XmlSerializer.serialize(system_of(4, force_of(Network())))
    system = XmlSerializer.deserialize(reformat(xml))
    assert_matches(REFERENCE.context(system, points(4)), Network())


def test_xml_is_compact_and_holds_no_compiled_state(force_of):
    model = Network()
    model.register_buffer("bulk", torch.randint(256, (10**6,), dtype=torch.uint8))
    force = force_of(torch.compile(model, backend="aot_eager"))
    before = XmlSerializer.serialize(force)
    context = REFERENCE.evaluating(force, points(4))
    energy_of(context)
    assert len(before) < 1.4e6
    assert len(XmlSerializer.serialize(force)) < len(before) + 200
    assert type(XmlSerializer.deserialize(before).getModel()) is Network


def test_version_1_file(route):
    """This file never changes. Its model is w·tanh(x) + b on the positions of particles 2 and 0."""
    xml = (Path(__file__).parent / "data" / "system-v1.xml").read_text()
    system = XmlSerializer.deserialize(xml)
    expected = ("saved::v1", "kept", 3, True, True, [2, 0], ["k"], [0.25], ["k"])
    assert settings_of(system.getForce(0)) == expected
    weights = torch.arange(1.0, 7.0, dtype=torch.float64)
    assert_matches(
        route.context(system, points(3) / 10),
        lambda x: 4.184 * ((10 * x[[2, 0]]).flatten().tanh() @ weights + 0.5 - 100),
    )


@pytest.mark.engines
def test_openmmtools_finds_the_parameter(force_of):
    """Scenario 35."""
    from openmmtools.states import GlobalParameterState, ThermodynamicState

    class State(GlobalParameterState):
        lam = GlobalParameterState.GlobalParameter("lam", standard_value=1.0)

    system = system_of(2, force_of(lambda x, lam: lam * well(x), parameters={"lam": 0.5}))
    state = State.from_system(system)
    assert state.lam == 0.5
    state.lam = 0.25
    state.apply_to_system(system)
    context = REFERENCE.context(system, TWO_POINTS)
    assert energy_of(context) == 3.5
    state.lam = 1.0
    state.apply_to_context(context)
    assert energy_of(context) == 14
    first, second = (ThermodynamicState(system, 300 * openmm.unit.kelvin) for _ in range(2))
    assert first.is_state_compatible(second)
