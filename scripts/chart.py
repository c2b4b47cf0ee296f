#!/usr/bin/env python3
"""Draws docs/speed.svg from the tables in docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
# The first row of each name, and what to call it.
ROWS = {
    "1 subscriber": "Redis protocol, 1 subscriber",
    "100 subscribers": "Redis protocol, 100 subscribers",
    "1,000 subscribers": "Redis protocol, 1,000 subscribers",
    "1,000 subscribers, TLS": "The same, with TLS",
    "WebSocket, 1,000 subscribers": "WebSocket, 1,000 subscribers",
    "SSE, 1,000 subscribers": "SSE, 1,000 subscribers",
}
WIDTH, LEFT, LONGEST, TOP, STEP = 860, 250, 480, 46, 50
STYLE = """text { font: 14px system-ui, sans-serif; fill: #1b2130 } .page { fill: #fff } .ours { fill: #2a63d8 } .peer { fill: #aab2c2 }
@media (prefers-color-scheme: dark) { text { fill: #e4e8f0 } .page { fill: #0f1218 } .ours { fill: #78a6ff } .peer { fill: #566074 } }"""


def read_rates(page: str) -> dict[str, dict[str, float]]:
    """Each row's millions a second, by server."""
    rates: dict[str, dict[str, float]] = {}
    servers: list[str] = []
    for line in page.splitlines():
        name, *cells = (cell.strip() for cell in line.strip("|").split("|"))
        if name == "Work":
            servers = cells[:-1]
        elif name in ROWS and name not in rates:
            figures = {server: cell.split() for server, cell in zip(servers, cells) if cell}
            rates[name] = {server: float(number) / (1 if unit == "M" else 1000) for server, (number, unit, _) in figures.items()}
    return rates


def draw(rates: dict[str, dict[str, float]]) -> str:
    height, scale = TOP + STEP * len(ROWS), LONGEST / max(row["tmq"] for row in rates.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"><style>{STYLE}</style>',
        f'<rect class="page" width="{WIDTH}" height="{height}" rx="8"/>',
        '<text x="16" y="26" style="font-weight: 600">Million deliveries for each second of one core, beside the fastest peer</text>',
    ]
    for index, (name, label) in enumerate(ROWS.items()):
        row, top = rates[name], TOP + STEP * index
        peer = max((server for server in row if server != "tmq"), key=row.__getitem__)
        parts.append(f'<text x="{LEFT - 10}" y="{top + 23}" text-anchor="end">{label}</text>')
        for y, server, kind in ((top, "tmq", "ours"), (top + 19, peer, "peer")):
            length = row[server] * scale
            parts.append(f'<rect class="{kind}" x="{LEFT}" y="{y}" width="{length:.1f}" height="17" rx="2"/>')
            parts.append(f'<text x="{LEFT + length + 7:.1f}" y="{y + 13}">{row[server]:g} {server}</text>')
    return "\n".join([*parts, "</svg>\n"])


(DOCS / "speed.svg").write_text(draw(read_rates((DOCS / "performance.md").read_text())))
