"""Fills a template. Every value is escaped, and a page may load nothing and run only its own script."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from planner.reports.figures import bytes_text, seconds_text
from planner.reports.tables import amount, printable, share


@cache
def _asset(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def content_security_policy() -> str:
    def hashed(name: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(_asset(name).encode()).digest()).decode()}'"

    return (
        f"default-src 'none'; style-src {hashed('page.css')}; script-src {hashed('slices.js')}; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )


def _shown(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.2f}".rstrip("0").rstrip(".")
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(seconds=seconds_text, bytes=bytes_text, amount=amount, share=share)
    environment.globals.update(
        style=Markup(_asset("page.css")), script=Markup(_asset("slices.js")), policy=content_security_policy(), zip=zip
    )
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)
