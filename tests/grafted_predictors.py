"""Tiny models whose MTP layer is a second tiny model of transformers, a *block*, under the published names.

Each function writes a folder, and gives what `predictors.oracle_logits` would. Where `MtpModel` lacks the family, the
oracle is the block, given the joined inputs.
"""

import json
import re

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.predictors import LENGTHS, TOKENS
from tests.specimens import specimens

IDS = torch.tensor([TOKENS])
ROWS = np.array(LENGTHS) - 2


def save_mimo(folder):
    """As llama.cpp has it, the layer takes hidden states from before the last norm."""
    own = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"], "hybrid_layer_pattern": [1]}
    model, block = _model_and_block(folder, "mimo_v2_flash", own | {"num_hidden_layers": 1})
    names = {
        r"model\.layers\.0\.post_attention_layernorm": "model.mtp.layers.0.pre_mlp_layernorm",
        r"model\.layers": "model.mtp.layers",
        r"model\.norm": "model.mtp.layers.0.final_layernorm",
    }
    join = _graft(folder, names, "model.mtp.layers.0")
    return _through_block(model, block, join, model.model.layers[-1])


def save_nemotron(folder):
    model, block = _model_and_block(folder, "nemotron_h", {"hybrid_override_pattern": "*E"})
    names = {r"(backbone|model)\.layers": "mtp.layers", r"(backbone|model)\.norm_f": "mtp.layers.1.final_layernorm"}
    join = _graft(folder, names, "mtp.layers.0")
    _add_keys(folder, num_nextn_predict_layers=1)
    return _through_block(model, block, join, model.model.norm_f)


def save_glm5_next(folder):
    """The block's streams are made to add as one residual stream does."""
    own = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_layer_types": ["sparse"]}
    model, block = _model_and_block(folder, "glm5_next", own)
    prefix = f"model.language_model.layers.{model.config.text_config.num_hidden_layers}"
    names = {
        r"model\.language_model\.layers\.0(?!\.hc_)": prefix,
        r"model\.language_model\.norm": f"{prefix}.shared_head.norm",
    }
    join = _graft(folder, names, prefix)
    _add_keys(folder, "text_config", num_nextn_predict_layers=1)

    def unmixed(module, inputs, output):
        post, comb, _ = output
        return torch.ones_like(post), torch.eye(comb.shape[-1]).expand_as(comb), inputs[0][:, :, 0]

    (layer,) = block.get_decoder().layers
    for connection in layer.attn_hc, layer.ffn_hc:
        connection.register_forward_hook(unmixed)
    return _through_block(model, block, join, model.get_decoder().norm)


def save_inkling(folder, is_sliding=True, has_last_norm=False):
    """`MtpModel` is the oracle. It is given the embedding after the model's norm of it, as vLLM gives it."""
    from transformers import AutoConfig
    from transformers.modeling_layers import MtpModel

    local = [0] if is_sliding else []
    model, _ = _model_and_block(folder, "inkling", {"num_hidden_layers": 1, "local_layer_ids": local})
    names = {r"model\.llm\.layers\.0": "model.mtp.layers.0.transformer_block"}
    names |= {r"model\.llm\.norm": "model.mtp.chain_norm"} if has_last_norm else {}
    _graft(folder, names, "model.mtp.layers.0", ("embed_norm", "hidden_norm", "input_proj"))
    design = {"num_nextn_predict_layers": 1, "local_layer_ids": local, "chain_hidden_post_norm": has_last_norm}
    config = json.loads((path := folder / "config.json").read_text())
    text = {key: value for key, value in config["text_config"].items() if not re.search("mtp|chain", key)}
    path.write_text(json.dumps(config | {"text_config": text, "mtp_config": design}))
    model.config = AutoConfig.from_pretrained(folder, attn_implementation="eager")
    predictor, decoder = MtpModel.from_pretrained(model).eval(), model.get_decoder()
    with torch.no_grad():
        hidden, positions = decoder(IDS[:, :-1]).last_hidden_state, torch.arange(len(TOKENS) - 1)[None]
        hidden = predictor.forward_layer(0, hidden, positions, None, inputs_embeds=decoder.embed_tokens(IDS[:, 1:]))
        return predictor._project_to_logits(hidden)[0, ROWS].numpy()


SAVERS = {"glm5_next": save_glm5_next, "inkling": save_inkling, "mimo_v2_flash": save_mimo, "nemotron_h": save_nemotron}


def _model_and_block(folder, family, block_shape):
    specimen = specimens()[family]
    shape = specimen.shapes[0] | specimen.for_converter
    return specimen.saved(folder, shape).args[0], specimen.saved(folder / "block", shape | block_shape).args[0]


def _graft(folder, names, join_prefix, join_names=("enorm", "hnorm", "eh_proj")):
    """Add those of the block's tensors whose start `names` replaces, and a random join. Gives the join's weights."""
    tensors, random, width = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0), 64
    for name, tensor in load_file(folder / "block" / "model.safetensors").items():
        if start := next((start for start in names if re.match(start, name)), None):
            tensors[re.sub(start, names[start], name)] = tensor
    norms = [1 + 0.2 * torch.randn(width, generator=random) for _ in range(2)]
    join = *norms, torch.randn(width, 2 * width, generator=random) * (2 * width) ** -0.5
    tensors |= {f"{join_prefix}.{name}.weight": values for name, values in zip(join_names, join, strict=True)}
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return join


def _add_keys(folder, section=None, **keys):
    config = json.loads((path := folder / "config.json").read_text())
    (config[section] if section else config).update(keys)
    path.write_text(json.dumps(config))


def _through_block(model, block, join, last_module):
    """`last_module` gives the model's hidden states."""
    (embedding_norm, hidden_norm, matrix), config, outputs = join, model.config.get_text_config(), []
    epsilon = getattr(config, "layer_norm_epsilon", config.rms_norm_eps)

    def normed(x, weight):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, epsilon)

    last_module.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    with torch.no_grad():
        model(IDS[:, :-1])
        embedded = model.get_input_embeddings()(IDS[:, 1:])
        joined = torch.cat([normed(embedded, embedding_norm), normed(outputs[0], hidden_norm)], -1) @ matrix.T
        return model.lm_head(block.get_decoder()(inputs_embeds=joined).last_hidden_state)[0, ROWS].numpy()
