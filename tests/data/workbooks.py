"""Writes the least of an .xlsx file that a spreadsheet opens."""

import io
import zipfile
from datetime import date, datetime, time, timedelta
from xml.sax.saxutils import escape

MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
STYLES = '<cellXfs><xf numFmtId="0"/><xf numFmtId="14"/><xf numFmtId="22"/></cellXfs>'


def workbook(hidden=(), **sheets):
    """Each sheet is a list of rows. A cell that is None is left out."""
    numbered = list(enumerate(sheets, 1))
    listing = "".join(
        f'<sheet name="{name}" sheetId="{n}" r:id="r{n}" state="{"hidden" if name in hidden else "visible"}"/>'
        for n, name in numbered
    )
    parts = {
        "_rels/.rels": links([("officeDocument", "xl/workbook.xml")]),
        "xl/workbook.xml": f'<workbook {MAIN} xmlns:r="{RELATIONS}"><sheets>{listing}</sheets></workbook>',
        "xl/_rels/workbook.xml.rels": links([("worksheet", f"worksheets/{n}.xml") for n, _ in numbered]),
        "xl/styles.xml": f"<styleSheet {MAIN}>{STYLES}</styleSheet>",
        **{f"xl/worksheets/{n}.xml": sheet(sheets[name]) for n, name in numbered},
    }
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return stream.getvalue()


def links(targets):
    each = [
        f'<Relationship Id="r{n}" Type="{RELATIONS}/{kind}" Target="{target}"/>'
        for n, (kind, target) in enumerate(targets, 1)
    ]
    return f"<Relationships>{''.join(each)}</Relationships>"


def sheet(rows):
    each = [
        f'<row r="{n}">{"".join(cell(f"{chr(65 + at)}{n}", value) for at, value in enumerate(row))}</row>'
        for n, row in enumerate(rows, 1)
    ]
    return f"<worksheet {MAIN}><sheetData>{''.join(each)}</sheetData></worksheet>"


def cell(place, value):
    if value is None:
        return ""
    if isinstance(value, str):
        return f'<c r="{place}" t="inlineStr"><is><t xml:space="preserve">{escape(value)}</t></is></c>'
    if isinstance(value, bool):
        return f'<c r="{place}" t="b"><v>{value:d}</v></c>'
    if isinstance(value, date):
        style, moment = (2, value) if isinstance(value, datetime) else (1, datetime.combine(value, time()))
        return f'<c r="{place}" s="{style}"><v>{(moment - datetime(1899, 12, 30)) / timedelta(days=1)}</v></c>'
    return f'<c r="{place}"><v>{value}</v></c>'
