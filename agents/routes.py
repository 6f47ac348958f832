"""The worker's web routes."""

import faust
from faust.web import Request, Response, View
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from pipeline import metrics
from pipeline.delivery.worker import Worker


def add_routes(app: faust.App, worker: Worker) -> None:
    @app.page("/metrics")
    async def serve_metrics(view: View, request: Request) -> Response:
        return view.bytes(generate_latest(metrics.REGISTRY), headers={"Content-Type": CONTENT_TYPE_LATEST})
