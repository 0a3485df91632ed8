"""Sphinx's settings. `make docs` builds the manual."""

project = "distrag"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "py:obj"
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = False

autodoc_default_options = {"members": True, "inherited-members": "tuple, BaseException, Dataset"}
autodoc_typehints = "none"  # most are Any, since a result's kind follows its arguments'
autodoc_preserve_defaults = True
napoleon_use_param = False  # keeps parameters that share a description together
