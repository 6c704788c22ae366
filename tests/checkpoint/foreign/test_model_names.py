"""Which file of a Hugging Face folder is the model, and which names an export gives its tensors."""

import json

import pytest
import safetensors.numpy
import torch
from torch import nn

import tensorkeep
from tests.support.formats import numbered
from tests.support.stores import write_tree
from tests.support.trees import assert_same
from tests.support.web import WebServer

ARRAYS = {"a": numbered(2), "b": numbered(3)}
WHOLE = safetensors.numpy.save(ARRAYS)
OTHER = safetensors.numpy.save({"other": numbered(1)})
CLUTTER = dict.fromkeys(
    ["training_args.bin", "optimizer.pt", "optimizer.safetensors", "vectors.index", "data.bin"],
    OTHER,
) | {"config.json": b"{}"}
SPELLINGS = [
    ("model.safetensors.index.fp16.json", "model.fp16-0000{}-of-00002.safetensors"),
    ("pytorch_model.bin.index.fp16.json", "pytorch_model.fp16-0000{}-of-00002.bin"),
    ("model.safetensors.index.json", "model.safetensors-{}-of-000002.safetensors"),
    *(
        (f"diffusion_pytorch_model.safetensors.{index}.json", f"diffusion_pytorch_model{shard}")
        for index in ("index.fp16", "fp16.index")
        for shard in (".fp16-0000{}-of-00002.safetensors", "-0000{}-of-00002.fp16.safetensors")
    ),
]


def shards(index, pattern):
    homes = {name: pattern.format(n) for n, name in enumerate(ARRAYS, 1)}
    files = {homes[name]: safetensors.numpy.save({name: ARRAYS[name]}) for name in ARRAYS}
    return files | {index: json.dumps({"weight_map": homes}).encode()}


@pytest.mark.parametrize(("index", "pattern"), SPELLINGS)
def test_a_sharded_variant(memory_root, index, pattern):
    write_tree(memory_root, shards(index, pattern) | CLUTTER | {"vae.safetensors": OTHER})
    assert_same(tensorkeep.load(memory_root), ARRAYS)
    with pytest.raises(FileExistsError):
        tensorkeep.save(memory_root, ARRAYS, format="huggingface")


@pytest.mark.parametrize("beside", [{}, {"vae.safetensors": OTHER}])
@pytest.mark.parametrize("pattern", sorted({pattern for _, pattern in SPELLINGS}))
def test_neither_a_lone_shard_nor_a_file_beside_it_is_the_model(memory_root, pattern, beside):
    write_tree(memory_root, {pattern.format(1): OTHER} | beside)
    with pytest.raises(FileNotFoundError, match="index is missing"):
        tensorkeep.load(memory_root)


def test_what_a_trainer_keeps_beside_a_model_is_not_the_model(memory_root):
    write_tree(memory_root, CLUTTER)
    with pytest.raises(FileNotFoundError):
        tensorkeep.load(memory_root)


@pytest.mark.parametrize(
    ("model", "lesser"),
    [
        ("model.fp16.safetensors", "pytorch_model.fp16.bin"),
        ("pytorch_model.bin", "model.fp16.safetensors"),
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors"),
        ("diffusion_pytorch_model.bin", "preview.safetensors"),
        ("adapter_model.bin", "scheduler.bin"),
    ],
)
def test_the_order_of_preference(memory_root, model, lesser):
    write_tree(memory_root, CLUTTER | {model: WHOLE, lesser: OTHER})
    assert_same(tensorkeep.load(memory_root), ARRAYS)


def test_of_two_variants_neither_is_guessed(memory_root):
    write_tree(memory_root, {"model.fp16.safetensors": WHOLE, "model.bf16.safetensors": OTHER})
    with pytest.raises(ValueError, match=r"several.*bf16.*fp16"):
        tensorkeep.load(memory_root)


def test_a_variant_on_a_server_that_cannot_list():
    with WebServer() as server:
        server.files = {f"/repo/{name}": data for name, data in shards(*SPELLINGS[0]).items()}
        assert_same(tensorkeep.load(f"{server.url}/repo"), ARRAYS)


def holder(**children):
    return nn.ModuleDict(children)


def layer():
    return nn.Linear(1, 1, bias=False)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: nn.DataParallel(layer()), ["weight"]),
        (lambda: nn.DataParallel(layer()).state_dict(), ["weight"]),
        (lambda: holder(module=layer()), ["module.weight"]),
        (lambda: nn.DataParallel(holder(module=layer())), ["module.weight"]),
        (lambda: holder(a=nn.DataParallel(layer()), module=layer()), ["a.weight", "module.weight"]),
        (lambda: holder(a=layer(), module=layer()).state_dict(), ["a.weight", "module.weight"]),
        (lambda: {"_orig_mod.module.h._orig_mod.w": torch.ones(1)}, ["h.w"]),
    ],
)
def test_an_export_strips_the_prefixes_of_wrappers_and_no_others(memory_root, make, names):
    tensorkeep.save(memory_root, make(), format="huggingface")
    assert list(tensorkeep.load(memory_root)) == names


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"_orig_mod.w": torch.ones(1), "w": torch.zeros(1)}, "two.*'w'.*prefixes"),
        ({"w": torch.eye(2).to_sparse()}, "'w"),
    ],
)
def test_an_export_that_would_not_load_whole_is_refused(memory_root, state, cause):
    with pytest.raises(ValueError, match=cause):
        tensorkeep.save(memory_root, state, format="huggingface")


@pytest.mark.interop
def test_transformers_agrees(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, n_positions=8)
    model = transformers.GPT2Model(config).half()
    model.save_pretrained(tmp_path / "variant", variant="fp16", max_shard_size="1KB")
    loaded = tensorkeep.load(tmp_path / "variant", framework="torch")
    torch.testing.assert_close(loaded, dict(model.state_dict()), rtol=0, atol=0)
    wrapped = torch.compile(nn.DataParallel(model))
    tensorkeep.save(tmp_path / "export", wrapped, format="huggingface")
    config.save_pretrained(tmp_path / "export")
    exported = transformers.AutoModel.from_pretrained(tmp_path / "export", dtype=torch.float16)
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)
