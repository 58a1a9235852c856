"""Reads the text of a program for a GPU."""

import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)")


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str


def _computations(text):
    """Returns each computation's instructions by its name. The entry's is ENTRY."""
    found = {}
    for entry, name, body in _COMPUTATION.findall(text):
        found[entry.strip() or name] = [
            Instruction(result, shape, opcode, re.findall(r"%([\w.-]+)", operands), attributes)
            for result, shape, opcode, operands, attributes in _INSTRUCTION.findall(body)
        ]
    return found


def readers_of_layer_matrices(text):
    """Returns the kernels that read a layer's matrix, following it through tuples and loops."""
    computations = _computations(text)
    readers = []

    def follow(computation, argument):
        held = {}  # True for a matrix, and for a tuple a list of what it holds
        for each in computations[computation]:
            operands = [held.get(name) for name in each.operands]
            if each.opcode == "parameter":
                is_matrix = "layers" in each.name and "norm" not in each.name
                held[each.name] = argument or is_matrix
            elif each.opcode == "tuple":
                held[each.name] = operands
            elif each.opcode == "get-tuple-element":
                index = int(re.search(r"index=(\d+)", each.attributes)[1])
                held[each.name] = operands[0] and operands[0][index]
            elif each.opcode in ("bitcast", "opt-barrier", "while"):
                held[each.name] = operands[0]
                if each.opcode == "while":
                    follow(re.search(r"body=%([\w.-]+)", each.attributes)[1], operands[0])
            elif True in operands:
                readers.append(each)

    follow("ENTRY", None)
    return readers


def is_product(instruction):
    """Returns whether it is a matrix product by Triton or cuBLAS."""
    return bool(re.search(r'"__triton\w*gemm|"__cublas', instruction.attributes))


def waits(text):
    """Returns the loops and branches for which the host must read a value from the device."""
    return [
        each.name
        for instructions in _computations(text).values()
        for each in instructions
        if each.opcode in ("while", "conditional") and "known_trip_count" not in each.attributes
    ]


def cudnn_results(stablehlo):
    """Returns the shapes of the results of each kind of call to cuDNN."""
    calls = re.findall(r'custom_call @"?__cudnn\$(\w+).*->(.*)', stablehlo)
    return {name: re.findall(r"tensor<(\w+)>", results) for name, results in calls}
