"""Builds the site: `sphinx-build -W -c docs . site/html`, from the root of the repository.

The root is the source folder, so the same relative links work in the repository and on the site.
"""

import shutil

import jfuzz

# The sidebar. A page that is missing here fails the build.
NAVIGATION = {
    "Start here": "docs/guide docs/terms",
    "Tasks": "docs/explaining docs/comparing docs/losses docs/kernels docs/accuracy "
    "docs/proofs docs/testing",
    "Notebooks": "notebooks/quickstart notebooks/porting notebooks/training notebooks/noise",
    "Searching": "docs/domains docs/objectives docs/programs docs/training docs/host "
    "docs/devices docs/coverage docs/shell",
    "Findings": "docs/reports docs/fixes docs/saving",
    "Other analyses and models": "docs/ranges docs/noise docs/onnx",
    "Evidence": "docs/figures docs/limits docs/library-faults docs/compiler",
    "API": "docs/reference docs/api/jfuzz docs/api/domains docs/api/objectives docs/api/training "
    "docs/api/strategies",
    "Extending": "docs/architecture CONTRIBUTING CHANGELOG",
}

project, release = "jfuzz", jfuzz.__version__
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/**", "notebooks/*.ipynb"]
exclude_patterns = [".*", "site"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 3
nb_execution_mode = "off"  # The notebooks are committed with their outputs, and CI runs them.

default_role = "code"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
napoleon_attr_annotations = False
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_use_param = napoleon_use_keyword = False  # Keeps "atol, rtol: ..." as one entry.
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"jfuzz {release}"
html_static_path, html_css_files = ["static"], ["site.css"]
html_copy_source = html_show_copyright = False


def add_navigation(app, page, source):
    """Keeps Sphinx's directives out of the README."""
    if page == root_doc:
        for caption, pages in NAVIGATION.items():
            lines = ["```{toctree}", ":hidden:", f":caption: {caption}", *pages.split(), "```"]
            source[0] += "\n" + "\n".join(lines) + "\n"


def add_index(app, error):
    if error is None and app.builder.format == "html":
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
