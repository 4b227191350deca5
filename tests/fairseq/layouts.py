"""Writes an oracle's weights in each of fairseq's layouts. Each writer returns the path that its users pass."""

import re
import warnings
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import nn


def save(path, oracle, weights, ranks=1, task="language_modeling", data="/data/corpus", updates=100, **entries):
    model = {"_name": "transformer_lm_gpt", **oracle.options}
    del model["vocab_size"]  # fairseq takes it from the data
    cfg = {
        "_name": None,
        "common": {"fp16": True},
        "distributed_training": {"distributed_world_size": ranks},
        "model": model,
        "task": {"_name": task, "data": data, "tokens_per_sample": model["max_target_positions"]},
    }
    state = {
        "args": None,
        "cfg": cfg,
        "model": OrderedDict(weights),
        "criterion": None,
        "optimizer_history": [{"optimizer_name": "FP16Optimizer", "num_updates": updates}],
        "task_state": {},
        "extra_state": {"train_iterator": {"epoch": 1}},
        "last_optimizer_state": {"state": {0: {"exp_avg": torch.ones(7), "step": updates}}},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state | entries, path)
    return path


def each_rank(oracle, ranks):
    """The model as each rank holds it, with its experts numbered from 0."""
    count, models = oracle.options["moe_expert_count"], [{} for _ in range(ranks)]
    for key, weight in oracle.weights().items():
        if match := re.fullmatch(r"(.*\.experts\.)(\d+)(\..*)", key):
            owner, local = divmod(int(match[2]), max(1, count // ranks))
            holders, key = models[owner::count], f"{match[1]}{local}{match[3]}"
        else:
            holders = models
        for model in holders:
            model[key] = weight
    return models


def save_split(folder, name, suffix, rank, oracle, weights, **options):
    experts = {key: weight for key, weight in weights.items() if "expert" in key}
    if experts:
        save(folder / f"{name}-rank-{rank}{suffix}.pt", oracle, experts, **options)
    if suffix or not rank:
        shared = {key: weight for key, weight in weights.items() if key not in experts}
        save(folder / f"{name}{'-shared' * bool(experts)}{suffix}.pt", oracle, shared, **options)
    return folder / f"{name}.pt"


def write_dense(folder, oracle, name="model", **options):
    """One file, as in the dense releases."""
    return save(folder / f"{name}.pt", oracle, oracle.weights(), **options)


def write_ranks(folder, oracle, ranks, name="model", **options):
    """As in the MoE releases."""
    for rank, weights in enumerate(each_rank(oracle, ranks)):
        path = save_split(folder, name, "", rank, oracle, weights, ranks=ranks, **options)
    return path


def write_fsdp(folder, oracle, ranks, name="checkpoint_last", **options):
    """As FSDP training writes by default: whole tensors, under the names and beside the metadata of shards."""
    metadata = {"param_metadata": [{"fsdp_path": "", "params": {"flat_param_0": {}}}], "buffer_names": []}
    for rank, weights in enumerate(each_rank(oracle, ranks)):
        held = weights if oracle.moe_layers or not rank else {}
        suffix = f"-shard{rank}"
        path = save_split(folder, name, suffix, rank, oracle, held, ranks=ranks, shard_metadata=metadata, **options)
    return path


def write_flat(folder, oracle, ranks, name="checkpoint_last", wrap_layers=True, **options):
    """As FSDP training writes with --use-sharded-state. fairscale itself cuts the weights."""
    count = oracle.options["moe_expert_count"] or ranks
    for rank, weights in enumerate(each_rank(oracle, ranks)):
        everyone, sharers = Group(rank, ranks), Group(rank // count, max(1, ranks // count))
        model = module_of(weights)
        for index, layer in list(model.decoder.layers.named_children()):
            experts = layer.moe_layer.experts if hasattr(layer, "moe_layer") else nn.Module()
            for local, expert in list(experts.named_children()):
                setattr(experts, local, wrap(expert, sharers))
            if wrap_layers:
                setattr(model.decoder.layers, index, wrap(layer, everyone))
        model = wrap(model, everyone)
        flat, metadata = model.local_state_dict(), model.local_metadata_dict()
        suffix = f"-shard{rank}"
        path = save_split(folder, name, suffix, rank, oracle, flat, ranks=ranks, shard_metadata=metadata, **options)
    return path


@dataclass
class Group:
    """All that FSDP asks of a process group in order to cut weights."""

    index: int
    count: int

    def rank(self):
        return self.index

    def size(self):
        return self.count


def wrap(module, group):
    from fairscale.nn import FullyShardedDataParallel

    cpu, dtype = torch.device("cpu"), next(module.parameters()).dtype
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")
    return FullyShardedDataParallel(
        module, group, group, flatten_parameters=True, compute_dtype=dtype, compute_device=cpu, state_dict_device=cpu
    )


def module_of(weights):
    """A module with this state dict. Tensors that share memory become one parameter."""
    root, parameters = nn.Module(), {}
    for key, weight in weights.items():
        *path, leaf = key.split(".")
        module = root
        for name in path:
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = getattr(module, name)
        if leaf in ("weight", "bias"):
            module.register_parameter(leaf, parameters.setdefault(weight.data_ptr(), nn.Parameter(weight.clone())))
        else:
            module.register_buffer(leaf, weight)
    return root
