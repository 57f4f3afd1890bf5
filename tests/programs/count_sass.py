"""`make sass`: what a warp executes in one step of each persistent kernel, on sm_90.

The step is one of training, for a warp that has units and one tile whose weights fill its
registers, when nothing has to be waited for twice.
"""

import re
import subprocess
import sys
from typing import NamedTuple

KERNEL = re.compile(
    r"Persistent(?P<pass>\w+?)INS.*?_\d(?P<cell>Lstm|Gru|Elman)E.*?(?P<kind>General|Standard)"
    r".*ArithmeticE(?P<arithmetic>\d).*RouteE(?P<route>\d)"
)
INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(@\S+ )?\s*([\w.]+)([^;]*);", re.M)
ARITHMETICS = ["fma x1", "fma x4", "tf32", "bf16", "all bf16", "all fp16"]
ROUTES = ["any", "block", "cluster", "grid"]

PRODUCT = re.compile(r"HMMA|FFMA")
WORK = re.compile(r"HMMA|FFMA|MUFU|BAR|SYNCS|STG|CCTL.E.PF2|LDG.E.128.STRONG")
SEND = re.compile(r"STS|STAS|STG.*STRONG")
# With the loads and shuffles that feed the product and add up its terms.
ARITHMETIC = re.compile(r"HMMA|F(?!LO)|MUFU|HADD2|HFMA2|SHFL|LDS")
BARRIER = re.compile(r"BAR|SYNCS.PHASECHK")
FENCE = re.compile(r"MEMBAR|FENCE")


class Instruction(NamedTuple):
    name: str
    is_conditional: bool
    target: int | None  # the index of the instruction that it may branch to


def parse(text):
    code = []
    for _, guard, name, operands in INSTRUCTION.findall(text):
        target = int(operands.split()[-1], 16) // 16 if name.startswith("BRA") else None
        code.append(Instruction(name, bool(guard) or "," in operands, target))
    return code


def loops_of(code):
    """As ranges. What follows the last exit only retries a wait."""
    end = max(i for i, instruction in enumerate(code) if instruction.name == "EXIT")
    branches = [(i, instruction.target) for i, instruction in enumerate(code[:end])]
    return [range(to, i + 1) for i, to in branches if to is not None and to <= i]


def steps_of(code):
    """For one to four tiles, the shortest way round the time loop that does all its work. Innermost
    loops are for plans with more weights or terms, or for waiting, and are passed by."""
    loops = loops_of(code)
    multiplying = [loop for loop in loops if any(PRODUCT.match(code[i].name) for i in loop)]
    time_loop = max(multiplying, key=len)
    innermost = [a for a in loops if not any(b != a and b[0] in a and b[-1] in a for b in loops)]
    spilled = [loop for loop in innermost if loop in multiplying]

    # From each instruction on, by the tiles that end and whether a send comes before a product:
    # less work, the length, and the instructions.
    best = {time_loop[-1]: {(0, False): (0, 1, [code[time_loop[-1]].name])}}
    for i in reversed(time_loop[:-1]):
        if any(i in loop for loop in spilled):
            continue
        name, is_conditional, target = code[i]
        counts = not any(i in loop for loop in innermost)
        is_send, is_product, is_work = (
            counts and bool(kind.match(name)) for kind in (SEND, PRODUCT, WORK)
        )
        best[i] = own = {}
        for to in [i + 1] if target is None else [target, *[i + 1] * is_conditional]:
            for (tiles, sends), (missed, length, rest) in (
                best.get(to, {}).items() if to > i else ()
            ):
                key = tiles + (is_product and sends), is_send or (sends and not is_product)
                way = missed - (is_work or is_send), length + 1, [name, *rest]
                own[key] = min(own.get(key, way), way)
    ways = best[time_loop[0]]
    most = max(tiles for tiles, _ in ways)
    return [
        min(way for (tiles, _), way in ways.items() if tiles == most - fewer)[2]
        for fewer in (3, 2, 1, 0)
    ]


def kernels(path):
    listing = subprocess.check_output(["cuobjdump", "-sass", "-arch", "sm_90", path], text=True)
    functions = [text.split("\n", 1) for text in listing.split("Function : ")[1:]]
    return [(found, parse(text)) for name, text in functions if (found := KERNEL.search(name))]


def line_of(kernel, code):
    step, with_two, *_ = steps_of(code)
    arithmetic, barriers, fences = (
        sum(bool(kind.match(name)) for name in step) for kind in (ARITHMETIC, BARRIER, FENCE)
    )
    names = kernel["pass"], ROUTES[int(kernel["route"])], ARITHMETICS[int(kernel["arithmetic"])]
    counts = len(step), len(step) - arithmetic, len(with_two), barriers, fences
    return *map(str.lower, (*names, kernel["cell"])), *counts


def main(paths):
    heads = (
        "pass",
        "route",
        "product",
        "cell",
        "all",
        "not maths",
        "two tiles",
        "barriers",
        "fences",
    )
    lines = sorted(line_of(*kernel) for path in paths for kernel in kernels(path))
    assert lines, "found no persistent kernel"
    for line in heads, *lines:
        print("".join(f"{cell:<10}" for cell in line).rstrip())
    return 1 if any(line[-1] for line in lines) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
