"""A model's own chat template, rendered in a sandbox, and tokenized as transformers does it."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import numpy as np
from jaxtyping import Int

from gptjax.data.tokenizers import Ids, Tokenizer
from gptjax.errors import UserError
from gptjax.system.folders import parse_json


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Chat:
    def __init__(self, tokenizer: Tokenizer, name: str) -> None:
        self._tokenizer, self._name, files = tokenizer, name, tokenizer.files
        names = ("special_tokens_map.json", "tokenizer_config.json", "chat_template.json")
        settings = {k: v for file in names if file in files for k, v in parse_json(files[file], file).items() if v}
        source = files.get("chat_template.jinja", b"").decode("utf-8-sig", "replace") or settings.get("chat_template")
        if isinstance(source, list):
            source = next((x.get("template") for x in source if isinstance(x, dict) and x.get("name") == "default"), "")
        if not source or not isinstance(source, str):
            raise UserError(f"{name} has no chat template. Ask it without --chat.")
        self.source = source
        tokens = {
            k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items() if k.endswith("_token")
        }
        self._tokens = {role: token for role, token in tokens.items() if isinstance(token, str)}
        self.render([{"role": "user", "content": "a"}])  # so that a broken template is refused before any work

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
        sandbox.globals |= {"raise_exception": _raise, "strftime_now": datetime.datetime.now().strftime}
        return sandbox.from_string(self.source)

    def render(self, messages: Sequence[Mapping[str, str]], **switches: bool) -> str:
        """Up to where the assistant's answer begins."""
        given: dict[str, Any] = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render(given | self._tokens | switches)
        except Exception as error:  # a template is a program
            raise UserError(f"The chat template of {self._name} fails: {type(error).__name__}: {error}") from None

    @functools.cached_property
    def _library(self) -> Any:
        library = self._tokenizer.as_library_tokenizer()
        library.post_processor = None  # it would trim spaces from the offsets
        return library

    def encode(self, message: Sequence[str | Ids], reply: Sequence[str]) -> tuple[Ids, Int[np.ndarray, "parts"]]:
        """A user's message and the assistant's reply, in parts. Also the first token of each part of the reply."""
        turn = {"role": "user", "content": "".join(map(self._tokenizer.as_text, message))}
        prompt = self.render([turn], enable_thinking=False)  # the reply is the answer, with no room to think first
        first = next(number for number, part in enumerate(reply) if part.strip())
        reply = [*[""] * first, reply[first].lstrip(), *reply[first + 1 :]]
        encoding = self._library.encode(prompt + "".join(reply), add_special_tokens=False)
        ends = np.maximum.accumulate([end for _, end in encoding.offsets])
        starts = len(prompt) + np.cumsum([0, *map(len, reply[:-1])])
        return np.array(encoding.ids, np.int32), np.searchsorted(ends, starts, side="right")
