"""How a workload runs on given hardware: layout, kernels and overlap.

A setting for one kind of layer is made only if the model has it, since the user may have named another model.
"""

import math
from typing import Literal

from core_hooks import Config
from megaplug_qwen35 import family


def _fusions(config: Config, cross_entropy: Literal["native", "te"]) -> None:
    """Stated in full, since Bridge's defaults depend on what is installed."""
    model = config.model
    model.gradient_accumulation_fusion = True
    model.cross_entropy_loss_fusion, model.cross_entropy_fusion_impl = True, cross_entropy
    if family.is_qwen35(model):
        family.fusions(model)
    config.train.manual_gc, config.train.manual_gc_interval = True, 100


def _expert_parallel(config: Config) -> None:
    if experts := config.model.num_moe_experts:
        config.model.expert_model_parallel_size, config.model.expert_tensor_parallel_size = math.gcd(8, experts), 1


def _graphs(config: Config) -> None:
    modules = ["attn", "moe_router", "moe_preprocess"] if config.model.num_moe_experts else ["attn", "mlp"]
    config.model.cuda_graph_impl, config.model.cuda_graph_modules = "transformer_engine", modules
    config.model.cuda_graph_warmup_steps = 3
    config.model.use_te_rng_tracker = config.rng.te_rng_tracker = True


def one_h100(config: Config, tokens: int | None = None) -> None:
    """`tokens` is the most that `merged_rows` may run at once."""
    _fusions(config, "te")
    if family.is_qwen35(config.model):
        family.gdn_fusions(config.model)
    config.model.max_seqlen_per_dp_cp_rank = tokens


def experts_on_one_h100(config: Config) -> None:
    """The frozen weights take 65 of the card's 79 GiB."""
    one_h100(config, tokens=16384)
    model = config.model
    model.recompute_granularity, model.recompute_method, model.recompute_num_layers = "full", "uniform", 1
    config.env_vars["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def eight_h100(config: Config) -> None:
    one_h100(config, tokens=8192)
    _expert_parallel(config)
    config.env_vars["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # the experts' loads change all the time


def sixteen_hoppers(config: Config) -> None:
    _fusions(config, "native")
    _expert_parallel(config)
    model = config.model
    model.tensor_model_parallel_size = model.pipeline_model_parallel_size = model.context_parallel_size = 2
    model.sequence_parallel = True
    model.max_seqlen_per_dp_cp_rank = 2048
    config.env_vars["CUDA_DEVICE_MAX_CONNECTIONS"] = 1  # lets sequence parallelism overlap on Hopper


def dense_gb200(config: Config) -> None:
    _fusions(config, "native")
    _graphs(config)
    config.train.micro_batch_size = 2
    config.mixed_precision.grad_reduce_in_fp32 = False
    config.ddp.overlap_grad_reduce = config.ddp.overlap_param_gather = True
    config.ddp.check_for_nan_in_grad = config.rerun_state_machine.check_for_nan_in_loss = False


def experts_gb200(config: Config) -> None:
    _fusions(config, "native")
    _expert_parallel(config)
    _graphs(config)
    if config.model.num_moe_experts:
        config.model.moe_flex_dispatcher_num_sms = 32
