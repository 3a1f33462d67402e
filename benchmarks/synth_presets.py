"""The published models that synth_gguf.py imitates: their sizes, tensors and keys."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Preset:
    arch: str
    layers: int
    embd: int
    vocab: int
    ff: int = 0  # of a dense net, or of the expert that all tokens share
    heads: int = 0
    kv_heads: int = 0
    head: int = 0  # its size
    experts: int = 0
    used: int = 0
    expert_ff: int = 0
    tied: bool = True
    v_heads: int = 0  # of a gated delta net
    window: int = 0
    global_kv_heads: int = 0  # Gemma 4's, if its global layers have fewer, whose keys are then their values too
    layer_input: int = 0
    caches: int = 1000  # later layers share those of the first so many
    predicts: bool = False  # an MTP block follows the layers
    target: str = ""  # a drafter's architecture
    taps: tuple[int, ...] = ()
    block: int = 0
    rank: int = 0  # DSpark's


# Without their next-token-prediction blocks, which those named -mtp have.
PRESETS = {
    "qwen3moe-30b-a3b": Preset("qwen3moe", 48, 2048, 151936, 0, 32, 4, 128, 128, 8, 768, tied=False),
    "qwen35-0.8b": Preset("qwen35", 24, 1024, 248320, 3584, 8, 2, 256, v_heads=16),
    "qwen35-4b": Preset("qwen35", 32, 2560, 248320, 9216, 16, 4, 256, v_heads=32),
    "qwen35-27b": Preset("qwen35", 64, 5120, 248320, 17408, 24, 4, 256, tied=False, v_heads=48),
    "qwen35moe-35b-a3b": Preset("qwen35moe", 40, 2048, 248320, 512, 16, 2, 256, 256, 8, 512, tied=False, v_heads=32),
    "gemma4-e4b": Preset("gemma4", 42, 2560, 262144, 10240, 8, 2, 256, window=512, layer_input=256, caches=24),
    "gemma4-31b": Preset("gemma4", 60, 5376, 262144, 21504, 32, 16, 256, window=1024, global_kv_heads=4),
    "gemma4-26b-a4b": Preset("gemma4", 30, 2816, 262144, 2112, 16, 8, 256, 128, 8, 704, window=1024, global_kv_heads=2),
    "gpt-oss-20b": Preset("gpt-oss", 24, 2880, 201088, 0, 64, 8, 64, 32, 4, 2880, tied=False, window=128),
    "nemotron3-30b-a3b": Preset("nemotron_h_moe", 52, 2688, 131072, 3712, 32, 2, 128, 128, 6, 1856, tied=False),
    "lfm2-2.6b": Preset("lfm2", 30, 2048, 65536, 10752, 32, 8, 64),
    "lfm2.5-2.6b": Preset("lfm2", 30, 2048, 128000, 10752, 32, 8, 64),
    "mamba-2.8b": Preset("mamba", 64, 2560, 50280),
    "zamba-7b": Preset("zamba", 76, 3712, 32000, 14848, 16, 16, 464),
    "blackmamba-2.8b": Preset("blackmamba", 36, 1472, 50304, experts=8, used=1, expert_ff=3872),
}
PRESETS |= {f"{name}-mtp": replace(p, predicts=True) for name, p in PRESETS.items() if p.arch.startswith("qwen35")}
PRESETS["qwen35-4b-dflash"] = Preset(
    "dflash", 6, 2560, 248320, 9216, 32, 8, 128, window=4096, target="qwen35", taps=tuple(range(2, 32, 4)), block=16
)
PRESETS["lfm2.5-2.6b-dspark"] = Preset(
    "dflash", 5, 2048, 128000, 6144, 32, 8, 64, target="lfm2", taps=(3, 10, 18, 22, 28), block=9, rank=256
)
GDN_HEAD, GDN_K_HEADS = 128, 16
LFM2_ATTENTION_LAYERS, LFM2_CONV = (2, 5, 9, 13, 17, 21, 24, 27), 3
SSM_CONV, MAMBA_STATE = 4, 16
GEMMA_PERIOD = 6
QUIET = 0.5  # the gain of a norm before few experts, so that a near tie of their router does not upset all later layers
NEMOTRON_ATTENTION_LAYERS, MAMBA2_HEADS, MAMBA2_INNER, MAMBA2_STATE, MAMBA2_GROUPS = (
    (5, 12, 19, 26, 33, 42),
    64,
    4096,
    128,
    8,
)
ZAMBA_HYBRID_LAYERS, ZAMBA_GROUPS = (2, *range(7, 76, 6)), 2

Keys = dict[str, object]


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # numpy order: the last axis is the row
    uniform: tuple[float, float] | None = None  # the range of an F32 tensor; None if quantized


def norm(name: str, *shape: int, gain: float = 1) -> Tensor:
    return Tensor(f"{name}.weight", shape, (0.8 * gain, 1.2 * gain))


def bias(name: str, *shape: int) -> Tensor:
    return Tensor(f"{name}.bias", shape, (-0.1, 0.1))


def matrix(name: str, *shape: int) -> Tensor:
    return Tensor(f"{name}.weight", shape)


def f32_matrix(name: str, *shape: int, gain: float = 1) -> Tensor:
    bound = gain * math.sqrt(3 / shape[-1])
    return Tensor(f"{name}.weight", shape, (-bound, bound))


# ---- What several have


def feed_forward(p: Preset, suffix: str = "", *, gated: bool = True) -> Iterator[Tensor]:
    stack, ff = ((p.experts,), p.expert_ff) if suffix == "_exps" else ((), p.ff)
    if gated:
        yield matrix(f"ffn_gate{suffix}", *stack, ff, p.embd)
    yield matrix(f"ffn_up{suffix}", *stack, ff, p.embd)
    yield matrix(f"ffn_down{suffix}", *stack, p.embd, ff)


def experts(p: Preset, *, gated: bool = True, norm_gain: float = 1) -> Iterator[Tensor]:
    yield f32_matrix("ffn_gate_inp", p.experts, p.embd, gain=1 / norm_gain)
    yield from feed_forward(p, "_exps", gated=gated)


def attention(p: Preset, *, norm_gain: float = 1, gated: bool = False, inputs: int = 1) -> Iterator[Tensor]:
    yield matrix("attn_q", p.heads * p.head * (1 + gated), inputs * p.embd)
    yield matrix("attn_k", p.kv_heads * p.head, inputs * p.embd)
    yield matrix("attn_v", p.kv_heads * p.head, inputs * p.embd)
    yield matrix("attn_output", p.embd, p.heads * p.head)
    if norm_gain:
        yield from (norm(name, p.head, gain=norm_gain) for name in ("attn_q_norm", "attn_k_norm"))


def mamba(p: Preset, groups: int = 1, gain: float = 1) -> Iterator[Tensor]:
    inner, rank, stack = 2 * p.embd, p.embd // 16, (groups,) * (groups > 1)
    yield matrix("ssm_in", 2 * inner, p.embd)
    yield f32_matrix("ssm_conv1d", inner, SSM_CONV)
    yield bias("ssm_conv1d", inner)
    yield matrix("ssm_x", *stack, rank + 2 * MAMBA_STATE, inner // groups)
    yield matrix("ssm_dt", *stack, inner // groups, rank)
    yield Tensor("ssm_dt.bias", (inner,), (-6.0, -2.0))
    yield Tensor("ssm_a", (inner, MAMBA_STATE), (-16.0, -1.0))
    yield Tensor("ssm_d", (inner,), (0.8 * gain, 1.2 * gain))
    yield matrix("ssm_out", p.embd, inner)


def ssm_keys(inner: int, state: int, rank: int, groups: int = 0) -> Keys:
    keys = {
        "conv_kernel": SSM_CONV,
        "inner_size": inner,
        "state_size": state,
        "time_step_rank": rank,
        "group_count": groups,
    }
    return {f"ssm.{key}": value for key, value in keys.items() if value}


def mamba_keys(p: Preset, groups: int = 0) -> Keys:
    return ssm_keys(2 * p.embd, MAMBA_STATE, p.embd // 16, groups)


def common_keys(p: Preset) -> Keys:
    keys: Keys = {"vocab_size": p.vocab, "block_count": p.layers + p.predicts, "embedding_length": p.embd}
    keys |= {"feed_forward_length": p.ff or p.expert_ff, "attention.head_count": p.heads}
    if p.heads:
        keys |= {
            "attention.head_count_kv": p.kv_heads,
            "attention.key_length": p.head,
            "attention.value_length": p.head,
        }
    if p.experts:
        keys |= {"expert_count": p.experts, "expert_used_count": p.used, "expert_feed_forward_length": p.expert_ff}
    return keys | ({"attention.sliding_window": p.window} if p.window else {})


# ---- Each architecture's layer, and its own keys


def qwen3moe_layer(p: Preset, index: int) -> Iterator[Tensor]:
    yield from (*attention(p), norm("ffn_norm", p.embd), *experts(p))


def qwen35_layer(p: Preset, index: int) -> Iterator[Tensor]:
    if index % 4 == 3:
        yield from attention(p, gated=True)
    else:
        inner = p.v_heads * GDN_HEAD
        channels = inner + 2 * GDN_K_HEADS * GDN_HEAD
        yield matrix("attn_qkv", channels, p.embd)
        yield matrix("attn_gate", inner, p.embd)
        yield matrix("ssm_alpha", p.v_heads, p.embd)
        yield matrix("ssm_beta", p.v_heads, p.embd)
        yield f32_matrix("ssm_conv1d", channels, SSM_CONV)
        yield Tensor("ssm_dt.bias", (p.v_heads,), (-4.0, -1.0))
        yield Tensor("ssm_a", (p.v_heads,), (-2.0, -0.1))
        yield norm("ssm_norm", GDN_HEAD)
        yield matrix("ssm_out", p.embd, inner)
    yield norm("post_attention_norm", p.embd)
    if p.experts:
        yield from (*experts(p), f32_matrix("ffn_gate_inp_shexp", 1, p.embd))
    yield from feed_forward(p, "_shexp" if p.experts else "")


def qwen35_keys(p: Preset) -> Keys:
    rope = {"rope.freq_base": 1e7, "rope.dimension_count": p.head // 4, "rope.dimension_sections": [11, 11, 10, 0]}
    ssm = ssm_keys(p.v_heads * GDN_HEAD, GDN_HEAD, p.v_heads, GDN_K_HEADS) | {"full_attention_interval": 4}
    ssm |= {"nextn_predict_layers": 1} if p.predicts else {}
    return rope | ssm | ({"expert_shared_feed_forward_length": p.ff} if p.experts else {})


def gemma4_heads(p: Preset, index: int) -> Preset:
    return p if (index + 1) % GEMMA_PERIOD else replace(p, head=2 * p.head, kv_heads=p.global_kv_heads or p.kv_heads)


def gemma4_layer(p: Preset, index: int) -> Iterator[Tensor]:
    own = gemma4_heads(p, index)
    absent = ("attn_k", "attn_v") if index >= p.caches else ("attn_v",) if p.global_kv_heads and own is not p else ()
    # Its scores are not scaled, so the norms keep them small.
    yield from (t for t in attention(own, norm_gain=own.head**-0.25) if not t.name.startswith(absent))
    yield from (norm(name, p.embd) for name in ("post_attention_norm", "ffn_norm", "post_ffw_norm"))
    # A layer that shrank the stream would make the next one's share of it larger, and so amplify every rounding.
    yield from (*feed_forward(p), Tensor("layer_output_scale.weight", (1,), (0.97, 1.03)))
    if p.experts:
        yield from (norm(name, p.embd) for name in ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"))
        yield f32_matrix("ffn_gate_inp", p.experts, p.embd)
        yield Tensor("ffn_gate_inp.scale", (p.embd,), (0.8 * p.embd**0.5, 1.2 * p.embd**0.5))
        yield matrix("ffn_gate_up_exps", p.experts, 2 * p.expert_ff, p.embd)
        yield matrix("ffn_down_exps", p.experts, p.embd, p.expert_ff)
        yield Tensor("ffn_down_exps.scale", (p.experts,), (0.8, 1.2))
    if p.layer_input:
        yield from (matrix("inp_gate", p.layer_input, p.embd), matrix("proj", p.embd, p.layer_input))
        yield norm("post_norm", p.embd)


def gemma4_others(p: Preset) -> Iterator[Tensor]:
    if p.layers >= GEMMA_PERIOD:
        yield Tensor("rope_freqs.weight", (p.head,), (1, 1))
    if p.layer_input:
        yield matrix("per_layer_token_embd", p.vocab, p.layers * p.layer_input)
        yield matrix("per_layer_model_proj", p.layers * p.layer_input, p.embd)
        yield norm("per_layer_proj_norm", p.layer_input)


def gemma4_keys(p: Preset) -> Keys:
    layers, sizes = range(p.layers), ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **{key + suffix: size for key in sizes for suffix, size in (("", 2 * p.head), ("_swa", p.head))},
        "attention.head_count_kv": [gemma4_heads(p, index).kv_heads for index in layers],
        "attention.sliding_window_pattern": [gemma4_heads(p, index) is p for index in layers],
        "attention.shared_kv_layers": max(0, p.layers - p.caches),
        "embedding_length_per_layer_input": p.layer_input,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }


def gpt_oss_layer(p: Preset, index: int) -> Iterator[Tensor]:
    for t in (*attention(p, norm_gain=0), *experts(p, norm_gain=QUIET)):
        yield from (t, bias(t.name.removesuffix(".weight"), *t.shape[:-1]))
    yield from (norm("attn_sinks", p.heads), norm("post_attention_norm", p.embd, gain=QUIET))


def gpt_oss_keys(p: Preset) -> Keys:
    yarn = {"type": "yarn", "factor": 32.0, "original_context_length": 4096}
    return {"rope.freq_base": 150_000.0} | {f"rope.scaling.{key}": value for key, value in yarn.items()}


def nemotron_has_experts(index: int) -> bool:
    others_before = index - sum(layer < index for layer in NEMOTRON_ATTENTION_LAYERS)
    return index not in NEMOTRON_ATTENTION_LAYERS and others_before % 2 == 1


def nemotron_layer(p: Preset, index: int) -> Iterator[Tensor]:
    if index in NEMOTRON_ATTENTION_LAYERS:
        yield from attention(p, norm_gain=0)
    elif nemotron_has_experts(index):
        yield from (*experts(p, gated=False), bias("exp_probs_b", p.experts), *feed_forward(p, "_shexp", gated=False))
    else:
        channels = MAMBA2_INNER + 2 * MAMBA2_GROUPS * MAMBA2_STATE
        yield matrix("ssm_in", MAMBA2_INNER + channels + MAMBA2_HEADS, p.embd)
        yield from (f32_matrix("ssm_conv1d", channels, SSM_CONV), bias("ssm_conv1d", channels))
        yield Tensor("ssm_dt.bias", (MAMBA2_HEADS,), (-6.0, -2.0))
        yield from (Tensor("ssm_a", (MAMBA2_HEADS, 1), (-16.0, -1.0)), Tensor("ssm_d", (MAMBA2_HEADS, 1), (0.8, 1.2)))
        # A loud first layer keeps the others' share of the stream small, and so their roundings too.
        yield norm("ssm_norm", MAMBA2_GROUPS, MAMBA2_INNER // MAMBA2_GROUPS, gain=1 if index else 10)
        yield matrix("ssm_out", p.embd, MAMBA2_INNER)


def nemotron_keys(p: Preset) -> Keys:
    return ssm_keys(MAMBA2_INNER, MAMBA2_STATE, MAMBA2_HEADS, MAMBA2_GROUPS) | {
        "feed_forward_length": [p.expert_ff * nemotron_has_experts(index) for index in range(p.layers)],
        "attention.head_count_kv": [p.kv_heads * (index in NEMOTRON_ATTENTION_LAYERS) for index in range(p.layers)],
        "attention.layer_norm_epsilon": 1e-5,
        "expert_shared_feed_forward_length": p.ff,
        "expert_shared_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
    }


def lfm2_layer(p: Preset, index: int) -> Iterator[Tensor]:
    if index in LFM2_ATTENTION_LAYERS:
        yield from attention(p)
    else:
        yield matrix("shortconv.in_proj", 3 * p.embd, p.embd)
        yield f32_matrix("shortconv.conv", p.embd, LFM2_CONV)
        yield matrix("shortconv.out_proj", p.embd, p.embd)
    yield from (norm("ffn_norm", p.embd), *feed_forward(p))


def lfm2_keys(p: Preset) -> Keys:
    kv_heads = [p.kv_heads * (index in LFM2_ATTENTION_LAYERS) for index in range(p.layers)]
    return {"attention.head_count_kv": kv_heads, "rope.freq_base": 1e6, "shortconv.l_cache": LFM2_CONV}


def zamba_layer(p: Preset, index: int) -> Iterator[Tensor]:
    yield from mamba(p, ZAMBA_GROUPS)
    if index in ZAMBA_HYBRID_LAYERS:
        yield matrix("ssm_mix", p.embd, p.embd)
    if index == ZAMBA_HYBRID_LAYERS[0]:
        yield from (norm("post_attention_norm", 2 * p.embd), *attention(p, norm_gain=0, inputs=2))
        yield from (norm("ffn_norm", p.embd), *feed_forward(p))


def zamba_keys(p: Preset) -> Keys:
    kv_heads = [p.kv_heads * (index in ZAMBA_HYBRID_LAYERS) for index in range(p.layers)]
    return mamba_keys(p, ZAMBA_GROUPS) | {"attention.head_count_kv": kv_heads}


def blackmamba_layer(p: Preset, index: int) -> Iterator[Tensor]:
    """The first is loud, as in Nemotron, or one near tie of a router would upset all later tokens."""
    yield from (*experts(p), bias("ffn_gate_inp", p.experts)) if index % 2 else mamba(p, gain=1 if index else 20)


def blackmamba_keys(p: Preset) -> Keys:
    return mamba_keys(p) | {"feed_forward_length": [index % 2 * p.expert_ff for index in range(p.layers)]}


def prediction_block(p: Preset) -> Iterator[Tensor]:
    yield from (norm(f"nextn.{name}", p.embd) for name in ("enorm", "hnorm", "shared_head_norm"))
    yield from (matrix("nextn.eh_proj", p.embd, 2 * p.embd), *qwen35_layer(p, 3))


def dflash_layer(p: Preset, index: int) -> Iterator[Tensor]:
    yield from (*attention(p), norm("ffn_norm", p.embd), *feed_forward(p))


def dflash_others(p: Preset) -> Iterator[Tensor]:
    yield from (matrix("fc", p.embd, len(p.taps) * p.embd), norm("enc.output_norm", p.embd))
    if p.rank:
        yield from (matrix("markov_w1", p.vocab, p.rank), matrix("markov_w2", p.vocab, p.rank))
        yield from (f32_matrix("conf_proj", 1, p.embd + p.rank), bias("conf_proj", 1))


def dflash_keys(p: Preset) -> Keys:
    pattern = {"attention.sliding_window_pattern": [index < p.layers - 1 for index in range(p.layers)]}
    return {"rope.freq_base": 1e7, "block_size": p.block, "target_layers": list(p.taps)} | (pattern if p.window else {})


class Architecture(NamedTuple):
    layer: Callable[[Preset, int], Iterator[Tensor]]
    keys: Callable[[Preset], Keys]
    pre_tokenizer: str
    context: int
    eps: float
    others: Callable[[Preset], Iterator[Tensor]] = lambda _: iter(())


ARCHITECTURES = {
    "qwen3moe": Architecture(qwen3moe_layer, lambda _: {"rope.freq_base": 1e6}, "qwen2", 262144, 1e-6),
    "qwen35": Architecture(qwen35_layer, qwen35_keys, "qwen35", 262144, 1e-6),
    "qwen35moe": Architecture(qwen35_layer, qwen35_keys, "qwen35", 262144, 1e-6),
    "gemma4": Architecture(gemma4_layer, gemma4_keys, "qwen2", 131072, 1e-6, gemma4_others),
    "gpt-oss": Architecture(gpt_oss_layer, gpt_oss_keys, "gpt-4o", 131072, 1e-5),
    "nemotron_h_moe": Architecture(nemotron_layer, nemotron_keys, "pixtral", 262144, 1e-5),
    "lfm2": Architecture(lfm2_layer, lfm2_keys, "lfm2", 128000, 1e-5),
    "dflash": Architecture(dflash_layer, dflash_keys, "", 128000, 1e-6, dflash_others),
    "mamba": Architecture(lambda p, _: mamba(p), mamba_keys, "olmo", 2**20, 1e-5),
    "zamba": Architecture(zamba_layer, zamba_keys, "olmo", 4096, 1e-5),
    "blackmamba": Architecture(
        blackmamba_layer, blackmamba_keys, "olmo", 2048, 1e-5, lambda p: iter([bias("output_norm", p.embd)])
    ),
}


def tensors(p: Preset) -> Iterator[Tensor]:
    if not p.target:
        yield matrix("token_embd", p.vocab, p.embd)
    yield norm("token_embd_norm" if p.arch == "lfm2" else "output_norm", p.embd)
    if not p.tied:
        yield matrix("output", p.vocab, p.embd)
    yield from ARCHITECTURES[p.arch].others(p)
    for index in range(p.layers + p.predicts):
        layer = ARCHITECTURES[p.arch].layer(p, index) if index < p.layers else prediction_block(p)
        for t in (norm("attn_norm", p.embd), *layer):
            yield replace(t, name=f"blk.{index}.{t.name}")


def keys_of(p: Preset) -> Keys:
    own = ARCHITECTURES[p.arch]
    return common_keys(p) | {"context_length": own.context, "attention.layer_norm_rms_epsilon": own.eps} | own.keys(p)
