"""AWQ, GPTQ, NVFP4 and other published layouts, packed or decoded by compressed-tensors.

Each encoder is for `quantized.convert`: it gives a matrix's tensors, and the values that they mean.
"""

import torch
from compressed_tensors.compressors import BaseCompressor, pack_to_int32, unpack_fp4_from_uint8
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.support import quantized as q


def scheme(preset, **weights):
    """One of compressed-tensors' presets, with some of its weights' settings changed."""
    stated = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    stated["weights"] |= weights
    return QuantizationScheme.model_validate(stated)


def compressed_config(*schemes, **more):
    groups = {f"group_{i}": each.model_dump(mode="json") for i, each in enumerate(schemes)}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": groups,
        "ignore": ["lm_head"],
    } | more


def decompress(tensors, scheme, format):
    """In fp32, where the library would round to bf16."""
    if "weight_global_scale" in tensors:
        packed = tensors["weight_packed"]
        values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1]).float()
        scales, divisor = tensors["weight_scale"].float(), tensors["weight_global_scale"]
        return dequantize(values, scales, args=scheme.weights, global_scale=divisor)
    if tensors["weight_scale"].is_floating_point():
        tensors = tensors | {"weight_scale": tensors["weight_scale"].float()}
    return (
        BaseCompressor.get_value_from_registry(format).decompress(tensors, scheme)["weight"].float()
    )


def compressed(scheme, format="pack-quantized", dtype=torch.bfloat16):
    def encode(weight):
        arguments = scheme.weights
        groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        low, high, state = groups.amin(-1), groups.amax(-1), {"weight": weight}
        if arguments.strategy == "tensor":
            low, high = low.min().view(1), high.max().view(1)
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scales, zeros = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
        state |= {"weight_scale": scales.to(dtype), "weight_zero_point": zeros}
        tensors = BaseCompressor.get_value_from_registry(format).compress(state, scheme)
        restored = decompress(tensors, scheme, format)
        if (inputs := scheme.input_activations) and inputs.dynamic is not True:
            name = "input_global_scale" if inputs.strategy == "tensor_group" else "input_scale"
            tensors[name] = torch.tensor([0.05])
        return tensors, restored

    return encode


def by_library(preset, format="pack-quantized", **weights):
    chosen = scheme(preset, **weights)
    return compressed_config(chosen, format=format), lambda _: compressed(chosen, format)


def round_by_group(weight, bits, index, symmetric):
    """Codes [N, K], and fp16 scales and zero points [N, groups]. `index` is each input's group."""
    top, members = (1 << bits) - 1, [weight[:, index == group] for group in range(index.max() + 1)]
    low = torch.stack([each.amin(1).clamp(max=0) for each in members], 1)
    high = torch.stack([each.amax(1).clamp(min=0) for each in members], 1)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).half()
    zeros = (
        torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round().clamp(0, top)
    )
    codes = (weight / scales[:, index] + zeros[:, index]).round().clamp(0, top)
    return codes.int(), scales, zeros.int()


def _words(codes, bits, dim=1):
    return pack_to_int32((codes - (1 << (bits - 1))).to(torch.int8), bits, packed_dim=dim)


def awq(group):
    def pack(codes):
        return _words(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def encode(weight):
        index = torch.arange(weight.shape[1]) // group
        codes, scales, zeros = round_by_group(weight, 4, index, symmetric=False)
        tensors = {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}
        read = AutoAWQConverter(group_size=group).process({f"m.{k}": v for k, v in tensors.items()})
        read = {name.removeprefix("m."): each for name, each in read.items()}
        return tensors, decompress(read, scheme("W4A16_ASYM", group_size=group), "pack-quantized")

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    return config | {"version": "gemm"}, lambda _: encode


def group_index(module, inputs, group, scattered):
    """Modules that read one input share an order, as they do in a real run, and experts do not."""
    index = torch.arange(inputs) // (inputs if group < 0 else group)
    parent, _, own = module.rpartition(".")
    seed = sum(map(ord, parent)) + own.startswith(("o_", "down_"))
    return index[torch.randperm(inputs, generator=torch.manual_seed(seed))] if scattered else index


def gptq_encoder(module, bits, group_size, sym=True, desc_act=False, checkpoint_format="gptq"):
    def encode(weight):
        index = group_index(module, weight.shape[1], group_size, desc_act)
        if not sym:  # a zero point of 0, which version 1 stores by borrowing from its neighbour
            weight = torch.cat([weight[:1].abs(), weight[1:]])
        codes, scales, zeros = round_by_group(weight, bits, index, sym)
        stored = _words(zeros.T, bits)
        if checkpoint_format == "gptq":
            ones = _words(torch.ones_like(zeros.T), bits)
            stored = _words((zeros.T - 1) % 8, bits) if bits == 3 else stored - ones
        tensors = {"qweight": _words(codes.T, bits, 0), "qzeros": stored, "scales": scales.T}
        restored = (codes - zeros[:, index]) * scales[:, index].float()
        return tensors | {"g_idx": index.int()}, restored

    return encode


def gptq(bits, group_size, **options):
    options |= {"bits": bits, "group_size": group_size}
    return {"quant_method": "gptq"} | options, lambda module: gptq_encoder(module, **options)


def act_order(module):
    """compressed-tensors' `actorder: group`, which its releases up to 0.17 write."""

    def encode(weight):
        index = group_index(module, weight.shape[1], 32, scattered=True)
        codes, scales, zeros = round_by_group(weight, 4, index, symmetric=True)
        tensors = {"weight_packed": _words(codes, 4), "weight_scale": scales, "weight_g_idx": index}
        return tensors, (codes - zeros[:, index]) * scales[:, index].float()

    return encode


def modelopt_nvfp4(weight):
    """It differs from compressed-tensors' in its names, and in storing the reciprocal."""
    tensors, restored = compressed(scheme("NVFP4A16"), "nvfp4-pack-quantized")(weight)
    return {
        "weight": tensors["weight_packed"],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": tensors["weight_global_scale"][0].reciprocal(),
        "input_scale": torch.tensor(0.01),
    }, restored


def modelopt_fp8(weight):
    tensors, restored = q.fp8(shape=lambda _: ())(weight)
    return tensors | {"input_scale": torch.tensor(0.05)}, restored


def modelopt_blocks(weight):
    tensors, restored = q.fp8((128, 128))(weight)
    return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, restored


mxfp8 = compressed(scheme("MXFP8A16"), "mxfp8-quantized")


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]} | more


def _mixed_precision():
    kinds = {"self_attn": ("FP8", modelopt_fp8), "mlp.down_proj": ("MXFP8", mxfp8)}
    kinds |= {"mlp": ("W4A16_NVFP4", modelopt_nvfp4)}
    layers = {
        f"model.layers.{layer}.{name}": {"quant_algo": algorithm}
        for name, (algorithm, _) in kinds.items()
        for layer in range(30)
    }

    def encoder_for(module):
        return next(encode for name, (_, encode) in kinds.items() if name in module)

    return modelopt("MIXED_PRECISION", quantized_layers=layers), encoder_for


def _floats_and_integers():
    floats, integers = scheme("FP8_DYNAMIC"), scheme("W4A16", group_size=32)
    floats.targets = ["re:.*self_attn.*"]
    encoders = compressed(integers), compressed(floats, "float-quantized")
    return compressed_config(integers, floats), lambda module: encoders["self_attn" in module]


def _dynamic_gptq():
    config, _ = gptq(4, 32)
    config["dynamic"] = {r"+:.*\.mlp\..*": {"bits": 8, "group_size": 64}, r"-:.*k_proj": {}}

    def encoder_for(module):
        settings = (8, 64) if ".mlp." in module else (4, 32)
        return None if "k_proj" in module else gptq_encoder(module, *settings)

    return config, encoder_for


FLOATS = {
    "nvfp4": by_library("NVFP4", "nvfp4-pack-quantized"),
    "modelopt-nvfp4": (modelopt("NVFP4", group_size=16), lambda _: modelopt_nvfp4),
    "mxfp8": by_library("MXFP8", "mxfp8-quantized"),
    "modelopt-fp8": (modelopt("FP8"), lambda _: modelopt_fp8),
    "modelopt-blocks": (modelopt("FP8_PB_WO"), lambda _: modelopt_blocks),
    "modelopt-mixed": _mixed_precision(),
}
INTEGERS = {
    "awq": awq(32),
    "gptq": gptq(4, 128),
    "gptq-asymmetric": gptq(4, 32, sym=False),
    "gptq-desc-act": gptq(4, 64, sym=False, desc_act=True),
    "gptq-v2": gptq(8, 64, sym=False, checkpoint_format="gptq_v2"),
    "gptq-3-bit": gptq(3, -1, sym=False),
    "gptq-2-bit": gptq(2, 32, desc_act=True),
    "gptq-dynamic": _dynamic_gptq(),
    "w4a16": by_library("W4A16", group_size=32),
    "w4a16-asymmetric": by_library("W4A16_ASYM", group_size=32),
    "w4a16-act-order": (by_library("W4A16", group_size=32)[0], act_order),
    "w8a16": by_library("W8A16", strategy="channel", group_size=None),
    "w8a8": by_library("W8A8", "int-quantized"),
    "w8a8-tensor": by_library("W8A8", "int-quantized", strategy="tensor", symmetric=False),
    "w4a8": by_library("W4A8", "int-quantized", group_size=32),
    "fp8-and-w4a16": _floats_and_integers(),
}
LAYOUTS = FLOATS | INTEGERS
"""Each layout's quantization_config, and a function from a module's name to its encoder."""
