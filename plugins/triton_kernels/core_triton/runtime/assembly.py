"""Reads a compiled kernel's resources and instructions."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from typing import Any

from core.platforms import Build
from core_triton.gpu import Gpu

_AMD_BITS = {"ubyte": 8, "sbyte": 8, "ushort": 16, "sshort": 16, "short": 16, "dword": 32}


def inspect_binary(compiled: Any, gpu: Gpu) -> Build:
    build = _amd(compiled.asm["amdgcn"]) if gpu.amd else _nvidia(compiled.asm)
    facts, fault = compiled.metadata, None
    if facts.shared > gpu.shared_kib * 1024:
        fault = f"needs {facts.shared} bytes of shared memory, where there are {gpu.shared_kib} KiB"
    elif facts.num_warps * gpu.wave > 1024:
        fault = f"has {facts.num_warps * gpu.wave} threads in a block, where 1024 is the most"
    elif (getattr(facts, "tmem_size", 0) or 0) > 512:
        fault = f"needs {facts.tmem_size} columns of tensor memory, where there are 512"
    return replace(build, shared=facts.shared, fault=fault)


def _commonest(pattern: str, text: str) -> str:
    return next(iter(Counter(re.findall(pattern, text)).most_common(1)), ("",))[0]


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern + r"\s*(\d+)", text)
    assert match, f"the compiler's output has no {pattern}"
    return int(match[1])


def _amd(text: str) -> Build:
    loads = re.findall(rf"(?:global|buffer)_load_(?:lds_)?({'|'.join(_AMD_BITS)})(?:x(\d))?", text)
    return Build(
        registers=_number(r"\.vgpr_count:", text),
        spills=_number(r"\.private_segment_fixed_size:", text),
        matrix=_commonest(r"v_mfma\w+", text),
        load_bits=max((_AMD_BITS[kind] * int(count or 1) for kind, count in loads), default=0),
    )


def _nvidia(asm: Any) -> Build:
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    ptx = asm["ptx"]
    loads = re.findall(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx)
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\], (0x\w+|\d+)", ptx)
    widths = [int(count or 1) * int(bits) for count, bits in loads] + [
        8 * int(n, 0) for n in copies
    ]
    matrix = _commonest(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)[\w.:]+", ptx)
    return Build(
        registers=_number("REG:", usage),
        spills=_number("STACK:", usage),
        matrix=re.sub(r"\.(mma_async|sync|aligned|row|col|cta_group::\d)", "", matrix),
        load_bits=max(widths, default=0),
    )
