"""MLflow's own web app, whose first page makes the sweep's saved view the browser's default.

A link can only open a saved view as a shared one, which MLflow forgets on the next page. What it
remembers is in the browser's local storage, so a script puts the view there before MLflow starts.
``fedsweep ui`` serves this app, through the entry point "fedsweep" in the group ``mlflow.app``.
"""

import os
from pathlib import Path

import flask
from jinja2.utils import htmlsafe_json_dumps
from mlflow.server import app as flask_app
from mlflow.server.fastapi_app import app

from fedsweep.tracking.view import BROWSER_VIEW_VARIABLE

__all__ = ["app"]

_SCRIPT = """<script>{
  const { experiment, view, sweep } = JSON.parse(SETTINGS);
  const page = `MLflowLocalStorage-1.1-ExperimentPage-["${experiment}"]-ReactComponentState`;
  // Other sweeps are served at this address too. The user's changes last until one of them is.
  if (localStorage.getItem("fedsweep.view") !== sweep + view) {
    localStorage.setItem("fedsweep.view", sweep + view);
    localStorage.setItem(page, view);
    localStorage.setItem("mlflow.workflowType_v1", '"machine_learning"');
    localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
  }
  history.replaceState(null, "", location.hash.replace("&viewStateShareKey=fedsweep", ""));
}</script>"""


@flask_app.before_request
def _first_page() -> flask.Response | None:
    """Answer a request for the first page with the script in it, and leave others to MLflow."""
    settings = os.environ.get(BROWSER_VIEW_VARIABLE)
    if flask.request.path != "/" or not settings:
        return None
    page = Path(flask_app.static_folder or "", "index.html").read_text("utf-8")
    script = _SCRIPT.replace("SETTINGS", htmlsafe_json_dumps(settings))
    response = flask.Response(page.replace("<head>", f"<head>{script}", 1))
    response.cache_control.no_store = True
    return response
