"""Real architectures and optimizers, each resumed once by PyTorch and once by us.

Both resume into fresh objects. Their outputs and their next steps must agree bit for bit.
"""

import io
import itertools
import random
import zlib

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune

from tensorkeep import load, save

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated", "error:.*(fits into|lacks the)")


def floats(*shape):
    return lambda layer, dtype: layer(torch.randn(shape).to(dtype))


def pairs(*shape):
    return lambda layer, dtype: layer(*torch.randn(2, *shape).to(dtype))


def tokens(layer, dtype):
    return layer(torch.randint(1, 9, (2, 4)))


def fake_quantized():
    layer = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    layer.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
    return torch.ao.quantization.prepare_qat(layer)


def tied():
    layer = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    layer[1].weight = layer[0].weight
    return layer


LAYERS = {
    "Linear": (lambda: nn.Linear(4, 4), floats(3, 4)),
    "Bilinear": (lambda: nn.Bilinear(4, 4, 2), pairs(3, 4)),
    "LazyLinear": (lambda: nn.LazyLinear(3), floats(3, 4)),
    "LazyBatchNorm": (lambda: nn.Sequential(nn.LazyBatchNorm1d(), nn.PReLU()), floats(3, 4)),
    "Conv1d": (lambda: nn.Conv1d(2, 2, 3, groups=2), floats(2, 2, 5)),
    "Conv2d": (
        lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last),
        floats(2, 2, 3, 3),
    ),
    "ConvTranspose3d": (lambda: nn.ConvTranspose3d(1, 2, 2), floats(1, 1, 2, 2, 2)),
    "BatchNorm": (lambda: nn.BatchNorm1d(4, momentum=None), floats(3, 4)),
    "InstanceNorm": (lambda: nn.InstanceNorm1d(2, 1e-5, 0.1, True, True), floats(2, 2, 5)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), floats(3, 4)),
    "RMSNorm": (lambda: nn.RMSNorm(4), floats(3, 4)),
    "Embedding": (lambda: nn.Embedding(9, 4, max_norm=1.0), tokens),
    "EmbeddingBag": (lambda: nn.EmbeddingBag(9, 4), tokens),
    "tied": (tied, tokens),
    "LSTM": (lambda: nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2), floats(3, 2, 4)),
    "GRU": (lambda: nn.GRU(4, 3), floats(3, 2, 4)),
    "Transformer": (lambda: nn.Transformer(4, 2, 1, 1, 8, batch_first=True), pairs(2, 3, 4)),
    "weight_norm": (lambda: parametrizations.weight_norm(nn.Linear(4, 4)), floats(3, 4)),
    "spectral_norm": (lambda: parametrizations.spectral_norm(nn.Linear(4, 4)), floats(3, 4)),
    "legacy spectral_norm": (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), floats(3, 4)),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(4, 4)), floats(3, 4)),
    "pruned": (lambda: prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5), floats(3, 4)),
    "averaged": (lambda: optim.swa_utils.AveragedModel(nn.Linear(4, 4)), floats(3, 4)),
    "fake quantized": (fake_quantized, floats(3, 4)),
    "scripted": (lambda: torch.jit.script(nn.Linear(4, 4)), floats(3, 4)),
}
FLOAT32_ONLY = {"orthogonal", "fake quantized", "LSTM"}

OPTIMIZERS = {
    "AdamW": lambda p: optim.AdamW(p, 0.01, amsgrad=True),
    "fused Adam": lambda p: optim.Adam(p, 0.01, fused=True),
    "SGD": lambda p: optim.SGD(p, 0.01, momentum=0.9, nesterov=True),
    "RMSprop": lambda p: optim.RMSprop(p, momentum=0.5, centered=True),
    **{
        name: getattr(optim, name) for name in ("Adadelta", "Adafactor", "Adamax", "RAdam", "Rprop")
    },
}
VARIATIONS = ("reordered", "frozen", "wrapped", "half")


class Twins(nn.Module):
    """Two alike layers, so that state which goes to the wrong one still fits."""

    def __init__(self, make, call, order, dtype):
        super().__init__()
        self.call, self.dtype = call, dtype
        for name in order:
            self.add_module(name, make().to(dtype))

    def forward(self):
        outputs = (self.call(layer, self.dtype) for layer in (self.a, self.b))
        a, b = (out if isinstance(out, torch.Tensor) else out[0] for out in outputs)
        return (a.float() - 1).square().mean() + 3 * (b.float() + 1).square().mean()


def build(make, call, make_optimizer, variations, seed, *, is_changed=False):
    """`is_changed` applies the variations that PyTorch's own resume does not survive."""
    torch.manual_seed(seed)
    order = "ba" if is_changed and "reordered" in variations else "ab"
    twins = Twins(make, call, order, torch.bfloat16 if "half" in variations else torch.float32)
    if "frozen" in variations:
        next(twins.a.parameters()).requires_grad = False
    optimizer = make_optimizer([p for p in twins.parameters() if p.requires_grad])
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    model = nn.DataParallel(twins) if is_changed and "wrapped" in variations else twins
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    """The loss of each step, and the final weights."""
    model, losses = getattr(state["model"], "module", state["model"]), []
    for step in steps:
        torch.manual_seed(step)
        state["optimizer"].zero_grad()
        (loss := model()).backward()
        state["optimizer"].step()
        state["scheduler"].step()
        losses.append(loss.detach())
    return losses, dict(model.state_dict())


def assert_resumes_as_pytorch(uri, *recipe):
    train(original := build(*recipe, seed=1), range(3))
    file = io.BytesIO()
    torch.save({name: part.state_dict() for name, part in original.items()}, file)
    save(uri, original)
    file.seek(0)
    theirs, ours = build(*recipe, seed=2), build(*recipe, seed=3, is_changed=True)
    for name, state in torch.load(file).items():
        theirs[name].load_state_dict(state)
    load(uri, into=ours)
    expected, actual = train(theirs, range(3, 6)), train(ours, range(3, 6))
    assert all(loss.isfinite() for loss in expected[0])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def variations_for(name, count):
    """None of them, all of them, and some seeded subsets."""
    choice = random.Random(zlib.crc32(name.encode()))
    subsets = [choice.sample(VARIATIONS, choice.randint(1, 3)) for _ in range(count)]
    for subset in [(), VARIATIONS, *subsets]:
        yield tuple(v for v in subset if not (v == "half" and name in FLOAT32_ONLY))


@pytest.mark.parametrize(
    ("layer", "optimizer", "variations"),
    [
        pytest.param(layer, optimizer, variations, id=f"{layer}-{optimizer}-{'+'.join(variations)}")
        for optimizers in [itertools.cycle(OPTIMIZERS)]
        for layer in LAYERS
        for variations, optimizer in zip(variations_for(layer, 2), optimizers, strict=False)
    ],
)
def test_pytorchs_layers(memory_root, layer, optimizer, variations):
    assert_resumes_as_pytorch(memory_root, *LAYERS[layer], OPTIMIZERS[optimizer], variations)


TEXT = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 4}
AUDIO = {
    "conv_dim": (4,),
    "conv_stride": (2,),
    "conv_kernel": (2,),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_prob": 0.0,
    "layerdrop": 0.0,
}


def both_sides(layer, dtype):
    ids = torch.randint(1, 9, (2, 4))
    return layer(ids, decoder_input_ids=ids)


FAMILIES = {
    "GPT2LMHeadModel": (TEXT | {"n_positions": 8}, tokens),
    "BertForMaskedLM": (TEXT, tokens),
    "LlamaForCausalLM": (GROUPED | {"tie_word_embeddings": True}, tokens),
    "MixtralForCausalLM": (GROUPED | {"num_local_experts": 2}, tokens),
    "MambaForCausalLM": (TEXT | {"state_size": 2}, tokens),
    "T5ForConditionalGeneration": (TEXT | {"d_ff": 8, "d_kv": 4}, both_sides),
    "ViTModel": (TEXT | {"image_size": 4, "patch_size": 2}, floats(2, 3, 4, 4)),
    "ResNetModel": ({"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}, floats(2, 3, 8, 8)),
    "Wav2Vec2Model": (TEXT | AUDIO, floats(2, 16)),
}


@pytest.mark.interop
@pytest.mark.parametrize(
    ("family", "variations"), [(name, v) for name in FAMILIES for v in variations_for(name, 1)]
)
def test_transformers_families(memory_root, family, variations):
    import transformers

    kind, (settings, call) = getattr(transformers, family), FAMILIES[family]

    def make():
        return kind(kind.config_class(**settings))

    assert_resumes_as_pytorch(memory_root, make, call, OPTIMIZERS["AdamW"], variations)


@pytest.fixture
def eager():
    """torchao compiles its steps, which takes minutes and changes nothing that is stored."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.interop
@pytest.mark.parametrize("variations", [(), VARIATIONS])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_optimizers(memory_root, eager, name, variations):
    import torchao.optim

    layer = (lambda: nn.Sequential(nn.PReLU(), nn.Linear(64, 64)), floats(3, 64))
    assert_resumes_as_pytorch(memory_root, *layer, getattr(torchao.optim, name), variations)


@pytest.mark.interop
@pytest.mark.parametrize("device", ["cpu", "meta", None])
@pytest.mark.parametrize(
    "config", ["Int8WeightOnly", "Int8DynamicActivationInt8Weight", "Float8WeightOnly"]
)
def test_torchaos_quantized_weights(memory_root, config, device):
    from torchao import quantization

    def make():
        model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 16)).bfloat16()
        if is_quantized:
            quantization.quantize_(model, getattr(quantization, f"{config}Config")())
        return model

    is_quantized, inputs = True, torch.randn(2, 32).bfloat16()
    save(memory_root, original := make())
    is_quantized = device != "meta"
    with torch.device(device or "cpu"):
        model = make()
    load(memory_root, into=model) if device else model.load_state_dict(load(memory_root))
    assert type(model[0].weight) is type(original[0].weight)
    assert torch.equal(model(inputs), original(inputs))
