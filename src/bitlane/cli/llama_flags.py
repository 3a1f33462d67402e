"""The flags of llama.cpp's programs that a command may lack. A command's own flags are looked up first."""

import re
from typing import TypeVar

T = TypeVar("T")


def _by_flag(rows: dict[str, T]) -> dict[str, T]:
    return {flag: value for flags, value in rows.items() for flag in flags.split()}


# These ask for what is always so, or tune llama.cpp's own machinery.
HARMLESS_SWITCHES = frozenset(
    """
    -fa --flash-attn --jinja --mmap --no-mmap -mmp --mlock -dio --direct-io --no-direct-io --repack -nr --no-repack
    --no-host -kvo --kv-offload -kvu --kv-unified -no-kvu --no-kv-unified --swa-full
    -cb --cont-batching --warmup --no-warmup --no-context-shift --cache-prompt --prefill-assistant -fit --fit
    -bs --backend-sampling --no-mmproj --no-mmproj-auto --no-mmproj-offload --no-escape --no-display-prompt
    -co --color --simple-io --perf --no-perf --show-timings --no-show-timings --progress --metrics --no-slots
    --no-ui --no-webui -v --verbose --log-verbose --log-disable --log-colors --log-prefix --no-log-prefix
    --log-timestamps --no-log-timestamps --verbose-prompt --check-tensors --mmproj-offload -nocb --no-cont-batching
    --no-cache-prompt --cache-idle-slots --no-cache-idle-slots -cmoed --cpu-moe-draft --spec-draft-cpu-moe
    """.split()  # noqa: SIM905
)

SWITCHES_BUT_IN_BENCH = ("-nkvo", "--no-kv-offload", "-nopo", "-embd", "--embeddings")  # which gives each a 0 or a 1

_ANY, _ZERO, _ONE = ".*", r"0(\.0*)?", r"1(\.0*)?"
_OFF = r"((dry|top_n_sigma|typ_p|xtc);?)*"  # samplers that do nothing until one of their flags is given

# For each flag, the values with which it changes nothing.
HARMLESS_VALUES = _by_flag(
    {
        "-b --batch-size -tb --threads-batch --threads-http --prio --prio-batch --poll --poll-batch --cpu-strict": _ANY,
        "--numa -lm --load-mode -lzm --lazy-mode -fitt --fit-target -fitc --fit-ctx -dt --defrag-thold --keep": _ANY,
        "-cram --cache-ram --cache-reuse -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step": _ANY,
        "-sps --slot-prompt-similarity -lv --verbosity --log-verbosity --cpu-strict-batch": _ANY,
        "-C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch": _ANY,
        # No drafter changes a token.
        "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -devd --device-draft --spec-draft-device": _ANY,
        "--spec-draft-n-min --draft-min --spec-draft-p-split --spec-draft-sampling -td --threads-draft": _ANY,
        "-ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v": _ANY,
        "--spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-mod-n-match --spec-ngram-mod-n-min": _ANY,
        "--spec-ngram-mod-n-max --spec-ngram-simple-min-hits --spec-ngram-size-n --spec-ngram-size-m": _ANY,
        "--spec-ngram-min-hits --draft-n-min --draft-p-split --spec-draft-threads -tbd --threads-batch-draft": _ANY,
        "-otd --override-tensor-draft -ncmoed --n-cpu-moe-draft": _ANY,
        # The details of samplers that cannot be turned on.
        "--dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --xtc-threshold": _ANY,
        "--mirostat-lr --mirostat-ent --dynatemp-exp --adaptive-decay": _ANY,
        "--mirostat --dry-multiplier --xtc-probability --dynatemp-range -mg --main-gpu": _ZERO,
        " ".join(SWITCHES_BUT_IN_BENCH): _ZERO,
        "--typical --typical-p -np --parallel": _ONE,
        "--top-nsigma --top-n-sigma --adaptive-target --repeat-last-n": r"-1(\.0*)?",
        "--samplers": _OFF
        + "".join(f"{name};?{_OFF}" for name in ("(penalties)?", "top_k", "top_p", "min_p", "temperature")),
        "-sm --split-mode": "none|layer|row|tensor",
        "--reasoning-format": "auto|deepseek",
        "-ot --override-tensor": "",
    }
)

# Model cards keep all experts on the CPU with a pattern such as `.ffn_.*_exps.=CPU`.
PLACEMENT = ("-ot", "--override-tensor")
EXPERTS_ON_CPU = re.compile(r"[\\.*]*(ffn_\.\*)?_?exps[\\.*]*(weight)?=CPU")

NEAREST = _by_flag(
    {
        "-ot --override-tensor -ncffn --n-cpu-ffn --moe-cache-mib": "--n-cpu-moe",
        "-mg --main-gpu -sm --split-mode --rpc": "--device",
        "-nkvo --no-kv-offload": "-ngl",
        "-nopo": "--no-op-offload",
        "-np --parallel": "`serve -np`, or `bench -npl`",
        "-npp": "--n-prompt",
        "-ntg": "--n-gen",
        "--draft --draft-n": "--draft-max",
        "--spec-default": "--spec-type",
        "--cors-origins": "--allow-origin",
        "-ins --instruct -cml --chatml": "-cnv",
        "--context-shift": "-c",
        "--dry-multiplier --repeat-last-n": "--repeat-penalty",
        "--mirostat --typical --typical-p --top-nsigma --top-n-sigma --xtc-probability --adaptive-target": "--min-p",
        "--dynatemp-range --samplers --sampler-seq --sampling-seq": "--temp",
        "--grammar --grammar-file": "--json-schema",
        "--chat-template --no-jinja --in-prefix --in-suffix --in-prefix-bos": "--chat-template-file",
        "--reasoning-format": "to leave it out, as thoughts are always kept apart",
        "--ignore-eos": "--logit-bias",
        "--rope-freq-scale --yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast": "--rope-scale",
        "--control-vector --control-vector-scaled": "--lora",
        "-mu --model-url": "-hf",
        "-bf --binary-file": "-f",
        "-pg": "--n-depth",
        "-hft --hf-token": "the variable HF_TOKEN",
        "--offline": "HF_HUB_OFFLINE=1",
        "--list-devices": "`bitlane devices`",
        "-mm --mmproj -mmu --mmproj-url --image --audio --video": "to leave it out, as Bitlane reads text only",
    }
)
