"""Draws `docs/performance.svg` from the first table of `docs/performance.md`."""

import re
from html import escape
from math import log2
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, EVEN, PER_DOUBLING, ROW = 12, 590, 56, 22

table = (DOCS / "performance.md").read_text().split("| lead |")[1].split("\n\n")[0]
rows = re.findall(r"(?m)^\| ([^|]+) \| [^|]+ \| ([^|:]+):[^|]+ \| ([\d.]+) ", table)
height = ROW * (len(rows) + 2)
parts = [f'<rect width="900" height="{height}" fill="white"/>']
for factor in (0.25, 0.5, 1, 2, 4, 8, 16):
    x = EVEN + PER_DOUBLING * log2(factor)
    colour = "#333" if factor == 1 else "#ddd"
    parts.append(f'<path d="M{x} {ROW}V{height - 10}" stroke="{colour}"/>')
    parts.append(f'<text x="{x}" y="15" text-anchor="middle">{factor:g}x</text>')
for index, (work, peer, lead) in enumerate(rows):
    y, end = ROW * (index + 2), EVEN + PER_DOUBLING * log2(float(lead))
    colour = "#2a7" if float(lead) >= 2 else "#89a" if float(lead) >= 1 else "#d54"
    label = escape(f"{work}, beside {peer}".replace("`", ""))
    parts.append(f'<text x="{LEFT}" y="{y}">{label}</text>')
    parts.append(f'<path d="M{EVEN} {y - 4}H{end:.0f}" stroke="{colour}" stroke-width="14"/>')
    parts.append(f'<text x="{max(end, EVEN) + 5:.0f}" y="{y}">{lead}</text>')
(DOCS / "performance.svg").write_text(
    f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" '
    'font-family="sans-serif" font-size="12">\n' + "\n".join(parts) + "\n</svg>\n"
)
