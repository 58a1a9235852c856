"""Serves gs://bucket on loopback, and keeps its objects as files. Usage: PORT FOLDER

gcp-storage-emulator knows nothing of the generations by which tensorstore commits a checkpoint, so
they are added here, as Cloud Storage's JSON API documents them.
"""

import sys
from http import HTTPStatus

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects


def with_generations(handler):
    def handle(request, response, storage):
        name = request.params.get("object_id") or request.query.get("name", [""])[0]
        try:
            generation = storage.get_file_obj(request.params["bucket_name"], name)["generation"]
        except NotFound:
            generation = "0"
        is_absent = generation == "0" and request.method != "POST"
        if not is_absent and request.query.get("ifGenerationMatch", [generation]) != [generation]:
            _ = request.data  # a body that is left unread resets the connection
            response.status = HTTPStatus.PRECONDITION_FAILED
        elif not is_absent and request.query.get("ifGenerationNotMatch") == [generation]:
            response.status = HTTPStatus.NOT_MODIFIED
        else:
            handler(request, response, storage)
        if request.method == "GET":
            response["x-goog-generation"] = generation

    return handle


if __name__ == "__main__":
    for _, handlers in server.HANDLERS:
        for method, handler in handlers.items():
            if handler in (objects.get, objects.download, objects.insert, objects.delete):
                handlers[method] = with_generations(handler)
    server.server.HTTPServer.request_queue_size = 128  # clients send many requests at once
    port, folder = sys.argv[1:]
    with server.create_server("127.0.0.1", int(port), default_bucket="bucket", data_dir=folder):
        print(flush=True)
        sys.stdin.read()
