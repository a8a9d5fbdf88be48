"""Macros: Python functions that SQL calls as `@name(arguments)`, and whose result replaces the call."""

from __future__ import annotations

import ast
import inspect
import io
import re
import sys
import tokenize
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from nes_coordinator.project.text import SqlText, TextEdit, format_path, read_text
from nes_core.errors import Code, NesError, SourceLocation, format_suggestion

_CALL = re.compile(r"(?<![\w@])@([^\W\d]\w*)\s*\(")
_STREAMBUILD_MODULES = (
    "streambuild",
    "streambuild.compiler",
    "streambuild.compiler.macros",
    "streambuild.compiler.macros.models",
)
_CALL_PREFIX = "macro__"
"""The identifier prefix that replaces "@", so that Python can parse a macro call."""


@dataclass(frozen=True)
class MacroContext:
    """The argument that a macro receives if its first parameter is named `ctx`."""

    variables: Mapping[str, Any]
    target_name: str | None = None
    database: str | None = None
    schema: None = None
    adapter_name: str = "nestream"
    dialect: str = "nestream"
    virtual_environments: bool = False


class MacroRegistry:
    def __init__(self, directory: Path, context: MacroContext) -> None:
        self._context = context
        self._functions: dict[str, Callable[..., Any]] = {}
        for path in sorted(directory.rglob("*.py")):
            if not any(component.startswith(("_", ".")) for component in path.relative_to(directory).parts):
                self._load_module(path)

    def expand_calls(self, sql: SqlText) -> SqlText:
        return sql.apply_edits(self._generate_edits(sql))

    def call_macro(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        if not (function := self._functions.get(name)):
            hint = (
                format_suggestion(name, self._functions)
                or f"; known macros: {', '.join(self._functions) or 'none'}"
            )
            raise _make_error(f'unknown macro "{name}"{hint}')
        if "ctx" in keywords:
            raise _make_error(f'the macro "{name}" receives ctx automatically; do not pass it')
        if next(iter(inspect.signature(function).parameters), None) == "ctx":
            arguments = (self._context, *arguments)
        try:
            return function(*arguments, **keywords)
        except NesError as error:
            raise _make_error(f'the macro "{name}" failed: {error.message}') from error
        except (Exception, SystemExit) as error:
            raise _make_error(f'the macro "{name}" failed: {type(error).__name__}: {error}') from error

    def _load_module(self, path: Path) -> None:
        text, module = read_text(path), ModuleType(f"nes_macros:{path}")
        module.__file__ = str(path)
        # A dataclass in the macro file looks up its module in sys.modules.
        sys.modules[module.__name__] = module
        try:
            tree = ast.parse(text, str(path))
            with _provide_streambuild_modules():
                # The code inherits this module's postponed annotations, so MacroContext needs no import.
                exec(compile(tree, str(path), "exec"), vars(module))
        except (Exception, SystemExit) as error:
            location = SourceLocation(format_path(path), getattr(error, "lineno", None) or 0)
            raise _make_error(f"cannot load the macros: {type(error).__name__}: {error}").with_position(
                location
            ) from error
        for node in tree.body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                if node.name in self._functions:
                    location = SourceLocation(format_path(path), node.lineno)
                    raise _make_error(f'the macro "{node.name}" is defined twice').with_position(location)
                self._functions[node.name] = getattr(module, node.name)

    def _generate_edits(self, sql: SqlText) -> Iterator[TextEdit]:
        end = 0
        while call := find_macro_call(sql, end):
            try:
                source, length = _translate_call(sql.text[call.start() :])
                result = self._evaluate_node(ast.parse(source, mode="eval").body)
                if not isinstance(result, str):
                    raise _make_error(
                        f'the macro "{call[1]}" must return a string, not {type(result).__name__}'
                    )
                if find_macro_call(SqlText(result, sql.tokenizer_class, sql.file)):
                    raise _make_error(f'the result of the macro "{call[1]}" contains a macro call')
            except SyntaxError as error:
                raise sql.make_error(
                    f'invalid arguments for the macro "{call[1]}": {error.msg}', call.start()
                ) from None
            except NesError as error:
                raise error.with_position(sql.get_location(call.start())) from error
            end = call.start() + length
            yield call.start(), end, result

    def _evaluate_node(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Call(ast.Name(name), arguments, keywords) if name.startswith(_CALL_PREFIX):
                if all(keyword.arg for keyword in keywords):
                    keyword_values = {
                        str(keyword.arg): self._evaluate_node(keyword.value) for keyword in keywords
                    }
                    return self.call_macro(
                        name.removeprefix(_CALL_PREFIX),
                        *map(self._evaluate_node, arguments),
                        **keyword_values,
                    )
            case ast.Constant(str() | int() | float() | None) | ast.UnaryOp(
                ast.USub() | ast.UAdd(), ast.Constant(int() | float())
            ):
                return ast.literal_eval(node)
            case ast.List(items):
                return list(map(self._evaluate_node, items))
            case ast.Tuple(items):
                return tuple(map(self._evaluate_node, items))
            case ast.Dict(keys, values) if all(isinstance(key, ast.Constant | ast.UnaryOp) for key in keys):
                return dict(
                    zip(map(self._evaluate_node, keys), map(self._evaluate_node, values), strict=True)
                )
        raise SyntaxError("expected strings, numbers, True, False, None, lists, tuples, dicts or @calls")


def find_macro_call(sql: SqlText, start: int = 0) -> re.Match[str] | None:
    """Returns the first macro call in `sql` from offset `start`, outside quotes and comments, or None."""
    if sql.text.find("@", start) < 0:
        return None
    calls = (_CALL.match(sql.text, token.start) for token in sql.scan_tokens(start) if token.text == "@")
    return next(filter(None, calls), None)


def _translate_call(text: str) -> tuple[str, int]:
    """Returns the macro call that starts `text` as Python source, and the call's length in `text`."""
    lines, line_starts, tokens, depth = io.StringIO(text), [], [], 0

    def read_line() -> str:
        line_starts.append(lines.tell())
        return lines.readline()

    with suppress(tokenize.TokenError):
        for token in tokenize.generate_tokens(read_line):
            if token.type != tokenize.COMMENT and token.string.strip():
                tokens.append(_CALL_PREFIX if token.string == "@" else f"{token.string} ")
            depth += (token.string == "(") - (token.string == ")")
            if token.string == ")" and not depth:
                return "".join(tokens), line_starts[token.end[0] - 1] + token.end[1]
    raise SyntaxError('its "(" is never closed')


@contextmanager
def _provide_streambuild_modules() -> Iterator[None]:
    """Temporarily registers stub modules, so that macros can import MacroContext from StreamBuild's paths."""
    stub_modules = {name: ModuleType(name) for name in _STREAMBUILD_MODULES if name not in sys.modules}
    for module in stub_modules.values():
        vars(module)["MacroContext"] = MacroContext
    sys.modules.update(stub_modules)
    try:
        yield
    finally:
        for name in stub_modules:
            del sys.modules[name]


def _make_error(message: str) -> NesError:
    return NesError(Code.InvalidStatement, message)
