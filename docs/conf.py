"""Sphinx's settings for the manual. `make docs` builds it."""

import re

from loopwright.trace.kinds import registered_kinds

project = html_title = "loopwright"
root_doc = "contents"
extensions = ["myst_nb", "sphinx.ext.autodoc"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
nb_execution_mode = "off"  # The tests run it.
default_role = "code"
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_typehints = "none"
autodoc_preserve_defaults = True
_PRIMITIVES = {kind.method for kind in registered_kinds()}


def _skips(app, what, name, member, skip, options):
    """The primitives have a page of their own."""
    is_primitive = name in _PRIMITIVES and "primitives" in getattr(member, "__module__", "")
    return skip or is_primitive


def _as_restructured_text(app, what, name, member, options, lines):
    """Docstrings are plain text, in which an asterisk or a bar means itself outside backticks."""

    def convert(found):
        return found[1] + "\\ " if found[1] else "\\" + found[2]  # An escaped space lets a letter follow the code.

    lines[:] = [re.sub(r"(`[^`]*`)|([*|])", convert, line) for line in lines]


def setup(app):
    app.connect("autodoc-skip-member", _skips)
    app.connect("autodoc-process-docstring", _as_restructured_text)
