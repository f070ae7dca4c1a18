"""The page's style sheet."""

CSS = """
:root { color-scheme: light; --ink: #1c2430; --grey: #5b6675; --line: #dde2e8; --blue: #2563a8 }
* { box-sizing: border-box }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: #fff;
  max-width: 1120px; margin: 0 auto; padding: 24px 16px 48px; overflow-wrap: anywhere }
h1 { font-size: 1.55em; line-height: 1.25; margin: 0 0 6px }
h2 { font-size: 1.2em; margin: 32px 0 10px }
h3 { font-size: 1.02em; margin: 0 0 10px }
h4 { font-size: .95em; margin: 12px 0 6px }
p { margin: 6px 0 }
a { color: var(--blue) }
nav { display: flex; flex-wrap: wrap; gap: 2px 16px; margin-top: 8px; font-size: .9em }
.note, figcaption { color: var(--grey); font-size: .87em }
.scroll { overflow: auto; max-height: 640px; border: 1px solid var(--line); border-radius: 6px }
table { border-collapse: collapse; width: 100%; font-size: .87em }
th, td { padding: 5px 8px; text-align: left; vertical-align: top; white-space: nowrap;
  unicode-bidi: plaintext }
th { position: sticky; top: 0; background: #f1f4f8; font-weight: 600 }
td { border-top: 1px solid var(--line) }
td.long { white-space: pre-line; min-width: 19em }
.n { text-align: right; font-variant-numeric: tabular-nums; width: 1% }
.bar { display: block; width: 100%; min-width: 48px; padding-top: 4px }
.bar span { display: block; height: 10px; min-width: 1px; background: var(--blue) }
.warning, .failure { border-left: 4px solid #d99a1c; background: #fdf6e5; padding: 6px 12px;
  margin: 6px 0; white-space: pre-line }
.failure { border-color: #c23a32; background: #fcefee }
.warning p, .failure p { margin: 1px 0 }
.warning .note, .failure .note { margin-left: 14px }
.warning details, .failure details { margin-top: 2px }
article { border: 1px solid var(--line); border-radius: 8px; padding: 16px; margin: 14px 0 }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 12px 28px; align-items: start }
.pair > * { min-width: 0 }
figure { margin: 0 }
svg { display: block; width: 100%; height: auto }
.pair svg, .narrow svg { max-width: 480px }
svg text { font-family: system-ui, sans-serif !important }
.matrix svg { max-width: 620px }
.tiles { display: grid; grid-template-columns: repeat(auto-fill, minmax(160px, 1fr)); gap: 14px }
.tiles img { width: 100%; aspect-ratio: 1; object-fit: contain; background: #f1f4f8 }
.verdict { font-size: 1.15em }
.narrow { display: none }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 14px; font-size: .9em;
  margin: 10px 0 0 }
dt { color: var(--grey) }
dd { margin: 0 }
details { margin-top: 10px }
summary { cursor: pointer; color: var(--blue); font-size: .9em }
@media (max-width: 760px) {
  body { padding: 16px 10px 32px }
  h1 { font-size: 1.25em }
  article { padding: 10px }
  td.long { min-width: 12em }
  td.long:last-child { min-width: 24em }
  .pair { grid-template-columns: 1fr }
  .wide { display: none }
  .narrow { display: block }
}
@media print {
  .scroll { max-height: none }
  nav { display: none }
  figure { break-inside: avoid }
}
"""
