"""The dashboard: a static page, and the routes that it calls. They change with the page, and are not public."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from . import downloads, jobs, pool

STATIC = Path(__file__).parent / "static"

router = APIRouter()
for _part in (pool, jobs, downloads):
    router.include_router(_part.router, prefix="/dashboard")


@router.get("/")
async def page() -> FileResponse:
    return FileResponse(STATIC / "index.html")
