"""Serve the web console at / and Swagger UI at /docs. Neither loads third-party resources."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_CONSOLE_DIRECTORY = Path(__file__).parent.with_name("console")
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# Forbids parsing strings as HTML. /docs omits it, because Swagger UI renders descriptions as HTML.
_TRUSTED_TYPES_POLICY = "; require-trusted-types-for 'script'; trusted-types 'none'"


def _add_file_route(
    app: FastAPI, url_path: str, file_path: Path, policy: str = _CONTENT_SECURITY_POLICY
) -> None:
    headers = {
        "content-security-policy": policy,
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",
    }

    @app.get(url_path, include_in_schema=False)
    async def send_file() -> FileResponse:
        return FileResponse(file_path, headers=headers)


def add_page_routes(app: FastAPI) -> None:
    console_policy = _CONTENT_SECURITY_POLICY + _TRUSTED_TYPES_POLICY
    _add_file_route(app, "/", _CONSOLE_DIRECTORY / "index.html", console_policy)
    _add_file_route(app, "/docs", _CONSOLE_DIRECTORY / "docs.html")
    for file_path in _CONSOLE_DIRECTORY.iterdir():
        if file_path.suffix != ".html":
            _add_file_route(app, f"/console/{file_path.name}", file_path)
    app.mount("/swagger", StaticFiles(packages=[("fastapi_offline", "static")]))
