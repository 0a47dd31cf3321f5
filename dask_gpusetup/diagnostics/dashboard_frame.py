"""The HTML around the page's plots, and the script that keeps it up to date.

The browser itself notices that reports have stopped, since a scheduler that has gone or
hangs cannot say so.
"""

from __future__ import annotations

import json

from dask_gpusetup.diagnostics.dashboard_cards import STYLE
from dask_gpusetup.diagnostics.dashboard_data import STALE_SECONDS

ABOVE = """
<style>
/* With a wide font Dask's bar would wrap, and cover the top of the page. */
@media (min-width: 801px) and (max-width: 1120px) {
  .navbar li a { padding-inline: 0.9vw; font-size: min(17px, 1.65vw); }
}
#updated { margin: 4px 0 0; padding: 6px 5px; font-size: 13px; color: #555; }
#updated.stale { color: white; background: #a3261c; font-size: 16px; padding: 10px; }
#updated.stale ~ * { opacity: 0.4; filter: grayscale(1); --when-fresh: none; }
</style>
<p id="updated" role="status">Asking the workers...</p>
<div id="problems"></div>
"""

_SCRIPT = """
// Change only the nodes that differ. Replacing all would end the user's selection.
function update(shown, wanted) {
  const nodes = [...wanted.childNodes];
  while (shown.childNodes.length > nodes.length) shown.lastChild.remove();
  nodes.forEach((node, place) => {
    const old = shown.childNodes[place];
    if (!old) shown.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node.nodeType === Node.TEXT_NODE) {
      if (old.data !== node.data) old.data = node.data;
    } else if (!old.isEqualNode(node)) {
      for (const name of old.getAttributeNames())
        if (!node.hasAttribute(name)) old.removeAttribute(name);
      for (const {name, value} of node.attributes) old.setAttribute(name, value);
      update(old, node);
    }
  });
}

const line = document.getElementById("updated"), parts = {};
const ASKING = line.textContent;
for (const id of ["problems", "hosts", "record"]) {
  const root = document.getElementById(id).attachShadow({mode: "open"});
  root.innerHTML = `<style>${STYLE}</style><div></div>`;
  parts[id] = root.lastChild;
}
let latest, received = performance.now(), isAsking = false, answers = 0;

// Bokeh cannot connect again once its session has ended or its token has expired. So
// ask the scheduler's web server, and start anew if that is well.
async function askServer() {
  isAsking = true;
  const options = {cache: "no-store", signal: AbortSignal.timeout(5000)};
  const response = await fetch("health", options).catch(() => null);
  answers = response && response.status < 500 ? answers + 1 : 0;
  // After a second answer, since a scheduler that was only held up catches up by then.
  if (answers > 1 && latest && line.className) location.reload();
  setTimeout(() => { isAsking = false; }, 2000);
}

function describe(isStale) {
  if (!isStale) return latest ? `GPU workers. Last updated at ${latest}.` : ASKING;
  const age = latest ?
    ` This page is out of date: it was last updated at ${latest}.` : "";
  if (!answers) return `No news from the scheduler.${age} It reconnects when it can.`;
  if (latest) return `The connection was lost.${age} Reconnecting...`;
  return "The scheduler answers, but this page gets no data from it. Reload the " +
    "page, and check that any proxy on the way passes WebSockets.";
}

setInterval(() => {
  const texts = window.Bokeh?.documents?.[0]?.get_model_by_name("texts")?.data;
  const time = texts?.time?.[0];
  if (time && time !== latest) [latest, received] = [time, performance.now()];
  for (const [id, part] of time ? Object.entries(parts) : []) {
    if (part.html === texts[id][0]) continue;
    const template = document.createElement("template");
    template.innerHTML = part.html = texts[id][0];
    update(part, template.content);
  }
  const isStale = performance.now() - received > STALE_SECONDS * 1000;
  if (!isStale) answers = 0;
  else if (!isAsking) askServer();
  line.className = isStale ? "stale" : "";
  if (line.textContent !== describe(isStale)) line.textContent = describe(isStale);
}, 500);
"""

BELOW = f"""
<div id="hosts"></div>
<div id="record"></div>
<script>
(() => {{
const STYLE = {json.dumps(STYLE)}, STALE_SECONDS = {STALE_SECONDS};
{_SCRIPT}
}})();
</script>
"""
