"""JSON schemas for replies. They are checked here, since a server may ignore the request for one."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import SchemaError, best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from llm_foundry.shared.inputs.records import MalformedRecord, to_json_value
from llm_foundry.shared.utils.config import parse_config, read_config
from llm_foundry.shared.utils.errors import UserError

_FENCED = re.compile(r"```\w*\s(.*?)```", re.DOTALL)


class InvalidReply(Exception):
    """A reply that is no JSON, or breaks the schema. `reason` names the rejection."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message[:300])
        self.reason = reason


class ReplySchema:
    """A checked JSON schema, which parses and validates replies."""

    def __init__(self, given: str) -> None:
        """Take JSON, or the name of a file."""
        inline = given.lstrip().startswith("{")
        self.content = parse_config(given.encode(), ".json", "--schema") if inline else read_config(Path(given))
        try:
            self._validator_class.check_schema(self.content)
            # An empty registry, since the usual one would download what a reference names.
            resolver = Registry().resolver_with_root(DRAFT202012.create_resource(self.content))
            for reference in re.findall(r'"\$ref": ("(?:[^"\\]|\\.)*")', json.dumps(self.content)):
                resolver.lookup(json.loads(reference))
        except SchemaError as error:
            raise UserError(f"--schema is no JSON schema, at {error.json_path}: {error.message}.") from None
        except Unresolvable as error:
            raise UserError(f"--schema refers to '{error.ref}', which is not in it.") from None

    @property
    def _validator_class(self) -> Any:
        return validator_for(self.content, Draft202012Validator)

    @cached_property
    def _validator(self) -> Any:
        return self._validator_class(self.content, registry=Registry(), format_checker=FormatChecker())

    def parse(self, reply: str) -> Any:
        """Return the value in a reply that is JSON, or holds one fenced block of it."""
        fenced = [] if reply.startswith(("{", "[", '"')) else _FENCED.findall(reply)
        try:
            value = to_json_value(json.loads(fenced[0] if len(fenced) == 1 else reply, parse_constant=_refuse))
        except (ValueError, RecursionError, MalformedRecord) as error:
            raise InvalidReply("invalid_json", str(error)) from None
        if violation := best_match(self._validator.iter_errors(value)):
            raise InvalidReply("wrong_shape", f"{violation.json_path}: {violation.message}")
        return value


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
