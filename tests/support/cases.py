"""Small calls for the framework tests: each op's shapes, by argument, and its options."""

# Between them these use every input of every op.
CASES = {
    "rms_norm": ({"x": (6, 4, 8), "weight": (4, 8)}, {"weight_offset": 1.0}),
    "add_layer_norm": (
        {"x": (6, 8), "residual": (6, 8), "weight": (8,), "bias": (8,), "gate": (6, 8)},
        {},
    ),
    "layer_norm": ({"x": (6, 4, 2), "weight": (4, 1)}, {"axis": 1}),
    "group_norm": (
        {"x": (6, 4, 3, 2), "weight": (4,), "bias": (4,), "pre_bias": (6, 4)},
        {"num_groups": 2, "activation": "silu"},
    ),
    "geglu": ({"x": (6, 8)}, {"packing": "interleaved"}),
    "swiglu": ({"x": (6, 8), "up": (6, 8)}, {"limit": 1.5}),
}
