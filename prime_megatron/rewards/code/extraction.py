"""Finding the program in the answer text."""

import ast
import re
import textwrap
import warnings

from prime_megatron.rewards.answer_tags import tagged_answer

_PYTHON_TAGS = ("python", "python3", "py", "py3")
_OPENING = re.compile(r"(?<!`)(`{3,})[ \t]*([\w+#.-]*)[ \t]*$")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def find_program(text: str) -> str | None:
    """The last block of Python that is a program, as against a sample run, a use of one or a quotation from one.

    A block that builds on an earlier one's definitions is joined to it. None if the last block is left open.
    """
    program = ""
    for block in _code_blocks(text.replace("\r\n", "\n")):
        program = _after(program, block) if program else block
    return program if program.strip() else None


def _code_blocks(text: str) -> list[str]:
    """Return the blocks marked as Python, or else those not marked at all, or else what `<answer>` tags hold."""
    blocks: dict[str, list[str]] = {}
    lines: list[str] = []
    fence = tag = ""
    for line in text.split("\n"):
        if fence:
            code, found, rest = line.partition(fence)
            rest = rest.lstrip("`")
            # A fence closes at the start or the end of a line. One that names Python means that the last never closed.
            if not found or (code.strip() and rest.strip() not in ("", "</answer>", *_PYTHON_TAGS)):
                lines.append(line)
                continue
            if rest.strip().lower() not in _PYTHON_TAGS:
                blocks.setdefault(tag, []).append(textwrap.dedent("\n".join([*lines, code])))
                line = rest
            fence = ""
        if opening := _OPENING.search(line):
            fence, lines = opening[1], []
            tag = "python" if opening[2].lower() in _PYTHON_TAGS else opening[2]
    if fence and tag == "python":
        return []
    if not blocks and "<answer>" in text:
        return [textwrap.dedent(tagged_answer(text, text.rindex("<answer>")))]
    return blocks.get("python") or blocks.get("", [])


def _after(program: str, block: str) -> str:
    """Return the program as it stands once `block` has followed it."""
    own_lines, earlier_lines = ({line.strip() for line in code.splitlines()} - {""} for code in (block, program))
    tree, earlier = _parse(block), _parse(program)
    if tree is None:  # a broken program withdraws the earlier one all the same
        return program if own_lines <= earlier_lines or block.lstrip().startswith((">>>", "$ ")) else block
    nodes = list(ast.walk(tree))
    if not any(isinstance(node, (*_DEFINITIONS, ast.Call, ast.Lambda)) for node in nodes):
        return program
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    borrowed = (used - _bound(tree)) & _bound(earlier) if earlier else set()
    reads = bool(re.search(r"\binput\(|\bstdin\b|\bopen\(0", block))
    writes = bool(re.search(r"\bprint\(|\bstdout\b", block))
    defines = any(isinstance(node, _DEFINITIONS) for node in tree.body)
    if own_lines <= earlier_lines and (borrowed or not (defines or (reads and writes))):
        return program
    if re.search(r"^\s*(?:from|import) solution\b", block, re.MULTILINE):
        return program
    if not borrowed:
        return block
    return f"{program}\n{block}" if defines or reads else program


def _parse(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _bound(tree: ast.Module) -> set[str]:
    """Return every name that the code gives a value, in whichever scope."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names
