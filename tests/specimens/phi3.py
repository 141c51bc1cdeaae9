import numpy as np

from tests.models.published import BF16, Published, layers, norms, outer, shaped, under, weights
from tests.specimens import Specimen

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0] * 6,
    "long_factor": np.linspace(1, 6, 6).tolist(),
}
SPECIMENS = (
    Specimen(
        "phi3",
        (
            {
                "pad_token_id": None,
                "rope_parameters": LONGROPE,
                "original_max_position_embeddings": 64,
                "sliding_window": 20,
                "tie_word_embeddings": True,
            },
            {"pad_token_id": None, "num_attention_heads": 2, "intermediate_size": 75, "sliding_window": 1000},
        ),
    ),
)

_LAYER = (
    norms(5120)
    | under("self_attn", weights(qkv_proj=(7680, 5120), o_proj=(5120, 5120)))
    | under("mlp", weights(gate_up_proj=(35840, 5120), down_proj=(5120, 17920)))
)
PUBLISHED = (
    Published(
        "microsoft/phi-4",
        "phi3",
        "The Hub's count, which vouches for sizes that were written from memory, and the names in transformers.",
        shaped("phi3", 100352, 5120, 17920, 40, 40, 10, 16384, **BF16, rope_theta=250000, sliding_window=None),
        outer(100352, 5120) | layers("0-39", _LAYER),
        14_659_507_200,
    ),
)
