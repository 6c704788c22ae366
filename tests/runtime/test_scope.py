"""`subtree`, `rename`, `select` and `exclude`, and what a load says when names do not fit."""

import argparse
import re
from collections import OrderedDict

import numpy as np
import pytest

import tensorkeep
from tensorkeep import load
from tests.support.internals import app

W = np.ones(2)


def weights(*names, value=0.0, size=2):
    return {name: np.full(size, value) for name in names}


def test_a_new_head_and_a_renamed_backbone_are_one_call(tmp_path):
    stored = {"model": weights("encoder.w", "head.w", "head.old", value=1.0), "step": 3}
    options = {"subtree": "model", "rename": {"encoder.": "backbone."}, "exclude": ["head.*"]}
    with tensorkeep.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, stored)
        uri = manager.restore().uri
        for call in (manager.restore, lambda **options: load(uri, **options)):
            target = weights("backbone.w") | weights("head.w", "head.new", size=5)
            call(into=target, **options)
            assert [array.sum() for array in target.values()] == [2, 0, 0]
    arguments = ["--subtree", "model", "--rename", "encoder.=backbone.", "--exclude", "head"]
    assert app.main(["convert", uri, str(tmp_path / "converted"), *arguments]) == 0
    assert list(load(tmp_path / "converted")) == list(load(uri, **options)) == ["backbone.w"]


@pytest.mark.parametrize(
    ("stored", "rename", "expected"),
    [
        ({"a.x": W, "a.b.x": W}, {"a.": "c.", "a.b.": "d."}, {"c.x": W, "d.x": W}),
        ({"a": W, "b": 1}, {"a": "b", "b": "a"}, {"b": W, "a": 1}),
        ({"w": W}, {"": "model/"}, {"model": {"w": W}}),
        ({"m": {"w": W}, "n": 1}, {"m/": ""}, {"w": W, "n": 1}),
        ({"a": {"b": W}}, lambda name: name.replace("/", "."), {"a.b": W}),
        ({"a/b": W}, {"a/": "c/"}, {"c/b": W}),
        ({"a": ({"w": W}, [1, 2])}, {"a/": "b/"}, {"b": ({"w": W}, [1, 2])}),
        ([{"w": W}, {"v": W}], {"0/": "1/", "1/": "0/"}, [{"v": W}, {"w": W}]),
        ({"s": {0: W, "0": 1, 1: W}}, {"s/1": "s/2"}, {"s": {0: W, "0": 1, 2: W}}),
        ({"a": argparse.Namespace(x=1)}, {"a/x": "b/y"}, {"b": argparse.Namespace(y=1)}),
        ({"a": {1, 2}, "e": {}}, str.upper, {"A": {1, 2}, "E": {}}),
    ],
)
def test_rename_keeps_all_but_the_names(saved, stored, rename, expected):
    assert repr(load(saved(stored), rename=rename)) == repr(expected)


@pytest.mark.parametrize(
    "rename", [{"a": "b"}, lambda name: "same", {"a": "b/below"}, {"b": "a/below"}]
)
def test_renames_that_collide_are_refused(saved, rename):
    with pytest.raises(ValueError, match=r"rename.*both.*'a'.*'b'"):
        load(saved(weights("a", "b")), rename=rename)


@pytest.mark.parametrize(
    "options",
    [{"rename": "a"}, {"rename": {"a": 1}}, {"rename": len}, {"subtree": 0}, {"exclude": [0]}],
)
def test_options_of_a_wrong_type_are_named(saved, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        load(saved(weights("a")), **options)


@pytest.mark.parametrize(
    ("options", "versions"),
    [
        (
            {"rename": {"enc.": "body.0."}},
            {"": 1, "body.0": 2, "body.0.norm": 3, "body.0.act": 4, "head": 5},
        ),
        (
            {"rename": lambda name: name.replace("norm.gamma", "ln.weight")},
            {"": 1, "enc": 2, "enc.ln": 3, "enc.act": 4, "head": 5},
        ),
        (
            {"rename": {"": "net."}},
            {"net": 1, "net.enc": 2, "net.enc.norm": 3, "net.enc.act": 4, "net.head": 5},
        ),
        ({"subtree": "enc"}, {"": 2, "norm": 3, "act": 4}),
    ],
)
def test_versions_follow_their_modules(saved, options, versions):
    state = OrderedDict(weights("enc.norm.gamma", "head.w"))
    modules = ["", "enc", "enc.norm", "enc.act", "head"]
    state._metadata = {module: {"version": n} for n, module in enumerate(modules, 1)}
    loaded = load(saved(state), **options)
    assert {module: entry["version"] for module, entry in loaded._metadata.items()} == versions


def test_select_and_exclude_see_the_new_names(saved):
    uri = saved({"m": weights("a.x", "a.y", "b.x")})
    options = {"rename": {"a.": "c."}, "select": "c.*", "exclude": ["*.y", "b.*"]}
    assert list(load(uri, subtree="m/", **options)) == ["c.x"]


def test_a_value_that_a_codec_needs_whole_is_excluded_whole(saved):
    uri = saved({"z": 1j, "w": W})
    assert list(load(uri, exclude="?", select="*")) == []
    assert list(load(uri, exclude="z")) == ["w"]
    with pytest.raises(ValueError, match=r"'z'.*complex"):
        load(uri, exclude="z/0")


@pytest.mark.parametrize("strict", [True, False])
def test_a_select_that_matches_nothing_raises_if_there_is_a_target(saved, strict):
    target = weights("a", "b")
    with pytest.raises(ValueError, match=r"select=\['c'\]"):
        load(saved(weights("a", "b", value=1.0)), into=target, select=["a", "c"], strict=strict)
    assert not target["a"].any()


def test_other_options_that_match_nothing_are_reported(saved):
    uri = saved({"model": weights("a")})
    with pytest.raises(ValueError, match=r"'modle'.*'model'"):
        load(uri, subtree="modle")
    with pytest.warns(UserWarning, match=r"rename=\['x'\]"):
        load(uri, rename={"x": "y"})
    with pytest.warns(UserWarning, match=r"exclude=\['haed'\]"):
        load(uri, subtree="model", into=weights("a", "head"), exclude=["head", "haed"])


@pytest.mark.parametrize(("stored", "own"), [("ab", "a"), ("a", "ab"), ("ab", "ac")])
def test_a_lenient_load_names_what_it_passed_over(tmp_path, stored, own):
    with tensorkeep.CheckpointManager(tmp_path) as manager:
        manager.save(1, weights(*stored))
        with pytest.warns(UserWarning, match="only in part") as caught:
            manager.restore(into=weights(*own), strict=False)
    assert set(re.findall(r"'(\w)'", str(caught[0].message))) == set(stored) ^ set(own)
    assert caught[0].filename == __file__


BODY = [f"h.{n}.{part}" for n in range(300) for part in ("attn.c_attn.bias", "mlp.weight")]
PREFIXED = [f"transformer.{name}" for name in BODY]
MASKS = [f"h.{n}.attn.bias" for n in range(300)]


def test_messages_are_short(saved):
    uri = saved(weights(*BODY))
    with pytest.raises(ValueError, match="lack the prefix") as refusal:
        load(uri, into=weights(*PREFIXED))
    with pytest.warns(UserWarning, match=r"rename=\{'': 'transformer.'\}") as caught:
        load(uri, into=weights(*PREFIXED), strict=False)
    for message in (str(refusal.value), str(caught[0].message)):
        assert len(message) < 1000
        assert message.count("595 more") == 2


@pytest.mark.parametrize(
    ("stored", "target", "option"),
    [
        (BODY, PREFIXED, "rename={'': 'transformer.'}"),
        (PREFIXED, BODY, "subtree='transformer'"),
        ([*PREFIXED, "lm_head.weight"], BODY, "subtree='transformer'"),
        ([*PREFIXED, "head.w"], [*BODY, "head.w"], "rename={'transformer.': ''}"),
        ([*BODY, "head.w"], [*PREFIXED, "head.w"], "rename={'head.': 'head.', '': 'transformer.'}"),
        (
            BODY + MASKS,
            PREFIXED,
            "rename={'': 'transformer.'}, exclude=['transformer.h.*.attn.bias']",
        ),
        (["a.w", "a.b", "c.g"], ["x.w", "x.b", "y.g"], "rename={'a.': 'x.', 'c.': 'y.'}"),
        (BODY, [*BODY, "head.w", "head.b"], "exclude=['head.*']"),
    ],
)
def test_the_option_that_an_error_suggests_cures_it(saved, stored, target, option):
    uri, into = saved(weights(*stored, value=1.0)), weights(*target)
    with pytest.raises(ValueError, match=f"loads with {re.escape(option)}[.,]"):
        load(uri, into=into)
    load(uri, into=into, **eval(f"dict({option})"))
    assert sum(not array.any() for array in into.values()) == max(len(target) - len(stored), 0)


@pytest.mark.parametrize(
    ("stored", "target", "given", "option"),
    [
        ({"model": weights("w"), "step": 1}, weights("w"), {}, "subtree='model'"),
        (weights("w"), {"model": weights("w")}, {}, "rename={'': 'model/'}"),
        ({"a": {"b": weights("w")}}, weights("w"), {"subtree": "a"}, "subtree='a/b'"),
        (weights("w", "fc.w"), weights("w") | weights("fc.w", size=3), {}, "exclude=['fc.*']"),
        (
            weights("w", "fc.w", "aux"),
            weights("w") | weights("head.w", size=3),
            {"exclude": "aux"},
            "exclude=['aux', 'head.*', 'fc.*']",
        ),
    ],
)
def test_suggestions_span_containers_and_shapes(saved, stored, target, given, option):
    uri = saved(stored)
    with pytest.raises(ValueError, match=f"loads with {re.escape(option)}[.,]"):
        load(uri, into=target, **given)
    load(uri, into=target, **given | eval(f"dict({option})"))


def test_layers_that_merely_look_alike_are_not_paired(saved):
    stored = weights("body.w", "cls.dense.w", "cls.dense.b", "cls.norm.w", "cls.norm.b", "cls.b")
    with pytest.raises(ValueError, match="exclude=") as refusal:
        load(saved(stored), into=weights("body.w", "pool.w", "pool.b"))
    assert "rename" not in str(refusal.value)


def test_a_model_that_judges_its_names_in_a_hook_gets_a_suggestion_too(saved):
    torch = pytest.importorskip("torch")
    body, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    model = torch.nn.ModuleDict({"body": body, "head": head})
    model.register_load_state_dict_pre_hook(lambda *arguments: None)
    stored = torch.nn.Linear(2, 2)
    uri = saved(stored)
    with pytest.raises(ValueError, match="prefix") as refusal:
        load(uri, into=model)
    option = re.search(r"with (rename=.*exclude=\[.*?\])", str(refusal.value))[1]
    load(uri, into=model, **eval(f"dict({option})"))
    assert torch.equal(body.weight, stored.weight)
