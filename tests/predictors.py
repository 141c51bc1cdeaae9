"""Tiny random models with a multi-token-prediction layer, under its published names. `MtpModel` is the oracle."""

import json

import gguf
import numpy as np

import colibri_jax
from colibri_jax.api.model import runtime_of
from colibri_jax.settings.schema import Settings
from colibri_jax.store.locate import locate_predictor
from tests import tiny
from tests.specimens import deepseek_v4, qwen4_exp

TOKENS = np.random.default_rng(0).integers(0, 300, 80).tolist()
LENGTHS = (70, 71, 73, 80)  # Of the texts that get a draft: after a long prompt, and after one token, two and many.
GLM_LAYERS = tiny.FAMILY_SHAPES["glm4_moe"]["num_hidden_layers"]
_ATTENDING_LAST = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
FAMILIES = (
    *("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
    *("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4_exp"),
)


def save(folder, family, change=lambda tensors: None, **shape):
    """Gives the model. Its MTP layer is its last layer with other values. `change` may alter what is on disk."""
    from safetensors.numpy import load_file, save_file

    if family == "qwen4_exp":
        model = tiny.save_random(folder, "qwen4_exp_text", tiny.SHAPE | qwen4_exp.SPECIMENS[0].shapes[0] | shape)
    else:
        model = tiny.save_hf(folder, family, **(_ATTENDING_LAST if family.startswith("qwen") else {}) | shape)
    tensors, random = load_file(folder / "model.safetensors"), np.random.default_rng(1)
    layers, width = model.config.num_hidden_layers, model.config.hidden_size

    def under(prefix):
        return {name.removeprefix(prefix): v.shape for name, v in tensors.items() if name.startswith(prefix)}

    def named(prefix, shapes):
        return {prefix + name: shape for name, shape in shapes.items()}

    block, vector, join = under(f"model.layers.{layers - 1}."), (width,), (width, 2 * width)
    if family.startswith("qwen"):
        own = {"fc": join, "norm": vector, "pre_fc_norm_hidden": vector, "pre_fc_norm_embedding": vector}
        if family == "qwen4_exp":
            own = dict.fromkeys(("fc_embedding", "fc_hidden"), (width, width))
            own |= {"pre_fc_norm_hidden": (model.config.hc_count * width,), "pre_fc_norm_embedding": vector}
        shapes = {f"mtp.{name}.weight": shape for name, shape in own.items()} | named("mtp.layers.0.", block)
        shapes |= named("mtp.hyper_connection_mixer.", under("model.hyper_connection_mixer."))
        keys = {"mtp_num_hidden_layers": 1}
    else:
        own = {"eh_proj": join, "enorm": vector, "hnorm": vector, "shared_head.norm": vector}
        shapes = named(f"model.layers.{layers}.", block | {f"{name}.weight": shape for name, shape in own.items()})
        keys = {"num_nextn_predict_layers": 1}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape, np.float32)
        tensors[name] = noise * shape[-1] ** -0.5 if len(shape) > 1 else 0.2 * noise + ("norm" in name)
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (path := folder / "config.json").write_text(json.dumps(json.loads(path.read_text()) | keys))
    return model


def oracle_logits(folder, model):
    """For each of `LENGTHS`, those of the first draft."""
    import torch
    from transformers.modeling_layers import MtpModel

    config, last_outputs = model.config, []
    # Not every config states its MTP layer to transformers, and some name the full-size model's.
    config.name_or_path, config.dtype, config.num_mtp_layers = str(folder), torch.float32, 1
    config.mtp_layer_types = getattr(config, "layer_types", [None])[-1:]
    config.mtp_mlp_layer_types = ["sparse"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"layers\.{config.num_hidden_layers}\."]
    predictor, tokens = MtpModel.from_pretrained(model).eval(), torch.tensor([TOKENS])
    last = model.model.layers[-1] if hasattr(model.model, "hyper_connection_mixer") else model.model.norm
    last.register_forward_hook(lambda module, inputs, output: last_outputs.append(output))
    # GLM-5's layers also return the tokens that they chose, which `MtpModel` does not expect.
    block = predictor.layers[0].mtp_block
    block.register_forward_hook(lambda module, inputs, output: output[0] if isinstance(output, tuple) else output)
    with torch.no_grad():
        model(tokens[:, :-1])
        positions = torch.arange(1, len(TOKENS))[None]
        hidden = predictor.forward_layer(0, last_outputs[0], positions, None, input_ids=tokens[:, 1:])
        return predictor.shared_head(hidden)[0].numpy()[np.array(LENGTHS) - 2]


def save_deepseek_v4(folder, **shape):
    """Gives what `oracle_logits` would. `MtpModel` has no V4, so a model of one layer is given the joined streams."""
    import torch
    from safetensors.torch import load_file, save_file

    def saved(place, ratios, hashed):
        layers = {"num_hidden_layers": len(ratios), "compress_ratios": ratios, "num_hash_layers": hashed}
        return deepseek_v4.save(place, deepseek_v4.FIRST | layers | shape).args[0]

    def normed(x, weight):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, model.config.rms_norm_eps)

    model, block = saved(folder, [4, 0], 1), saved(folder / "block", [0], 0)
    random, width, streams = torch.Generator().manual_seed(0), model.config.hidden_size, []
    join = {name: torch.randn(width, width, generator=random) * width**-0.5 for name in ("e_proj", "h_proj")}
    join |= {name: 1 + 0.2 * torch.randn(width, generator=random) for name in ("enorm", "hnorm")}
    tensors = load_file(folder / "model.safetensors") | {f"mtp.0.{name}.weight": join[name] for name in join}
    for name, tensor in load_file(folder / "block" / "model.safetensors").items():
        if name not in ("embed.weight", "head.weight"):
            tensors["mtp.0." + name.removeprefix("layers.0.")] = tensor
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    tokens = torch.tensor([TOKENS])
    model.model.layers[-1].register_forward_hook(lambda module, inputs, output: streams.append(output))
    with torch.no_grad():
        model(tokens[:, :-1])
        embedded = normed(model.model.embed_tokens(tokens[:, 1:]), join["enorm"]) @ join["e_proj"].T
        joined = embedded[:, :, None] + normed(streams[0], join["hnorm"]) @ join["h_proj"].T
        block.model.layers[0].register_forward_pre_hook(lambda module, inputs: (joined,))
        return model.lm_head(block.model(tokens[:, 1:]).last_hidden_state)[0].numpy()[np.array(LENGTHS) - 2]


def own_logits(source, **settings):
    """The same from an import that keeps its floats. Two more drafts follow each, and must leave no trace."""
    store = locate_predictor(source, Settings.parse(settings), None, to_plan=False).open()
    with colibri_jax.load(source, draft=store.path, **settings) as model:
        drafter, found = runtime_of(model).scheduler.drafter, []
        for length in LENGTHS:
            model.generate(TOKENS[: length - 1], max_tokens=1)
            drafts = drafter.drafts(TOKENS[:length])
            next(drafts)
            found.append(drafter._logits[0].copy())
            next(drafts), next(drafts)
    return np.array(found)


def save_gguf(folder, path, is_kept=lambda name: True):
    """A GLM-4.5 model, laid out as llama.cpp's converter does."""
    config, weights = json.loads((folder / "config.json").read_text()), tiny.hf_weights(folder)
    writer, names = gguf.GGUFWriter(path, "glm4moe"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, GLM_LAYERS + 1)
    experts = config["n_routed_experts"]
    tiny._add_config(writer, config | {"num_hidden_layers": GLM_LAYERS + 1})
    for key, value in {
        "nextn_predict_layers": 1, "expert_count": experts, "expert_gating_func": 2, "expert_group_count": 4,
        "expert_group_used_count": 2, "rope.dimension_count": 16,
    }.items():  # fmt: skip
        writer.add_uint32(f"glm4moe.{key}", value)
    writer.add_expert_weights_scale(1.5)
    writer.add_expert_weights_norm(True)
    tiny._add_tokenizer(writer, folder, 300)
    for name in [name for name in weights if ".experts.0." in name]:
        parts = [weights.pop(name.replace(".experts.0.", f".experts.{expert}.")) for expert in range(experts)]
        weights[name.replace(".experts.0.", ".experts.")] = np.stack(parts)
    for hf_name, values in weights.items():
        name = names.get_name(hf_name.replace("correction_bias", "correction.bias"), (".weight", ".bias"))
        if is_kept(name):
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_apart(folder, target):
    """The model without its MTP layer, and a file with only that."""
    own = f"blk.{GLM_LAYERS}."
    return (
        save_gguf(folder, target / "glm-F32.gguf", lambda name: not name.startswith(own)),
        save_gguf(folder, target / "mtp-glm-F32.gguf", lambda name: name.startswith(own) or "blk" not in name),
    )
