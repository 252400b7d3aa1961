"""A plain oslo.messaging server, client, notifier and listener, for the `rpc` suite.

Usage: oslo_peer.py TRANSPORT_URL

Each line of input is a JSON object that names a method of `Peer` under "do", with
the method's arguments. Each gets one line of output: {"ok": result} or
{"error": class, "message": text}. The peer ends when its input does.
"""

import json
import os
import queue
import sys
from typing import Any

import oslo_messaging
from oslo_config import cfg
from oslo_context.context import RequestContext

Json = dict[str, Any]

# Seconds to wait for a reply or a notification.
TIMEOUT = 50


class ContextSerializer(oslo_messaging.NoOpSerializer):  # type: ignore[misc]
    """Sends and reads contexts through oslo.context, as services do."""

    def serialize_context(self, context: RequestContext) -> Json:
        return context.to_dict()

    def deserialize_context(self, context: Json) -> RequestContext:
        return RequestContext.from_dict(context)


class RpcEndpoint:
    """The methods that the peer serves."""

    target = oslo_messaging.Target(namespace="plain", version="2.1")

    def __init__(self, heard: queue.Queue[Json]) -> None:
        self._heard = heard

    def whoami(self, context: RequestContext) -> Json:
        return context.to_dict()

    def note(self, context: RequestContext, text: str) -> None:
        self._heard.put({"text": text, "context": context.to_dict()})

    def divide(self, context: RequestContext, a: int, b: int) -> int:
        return a // b


class NotificationEndpoint:
    """Records the notifications of every priority."""

    def __init__(self, heard: queue.Queue[Json]) -> None:
        self._heard = heard
        for priority in "audit debug info warn error critical sample".split():
            self._add_handler(priority)

    def _add_handler(self, priority: str) -> None:
        def handle(
            context: RequestContext,
            publisher_id: str,
            event_type: str,
            payload: object,
            metadata: Json,
        ) -> None:
            self._heard.put(
                {
                    "priority": priority,
                    "context": context.to_dict(),
                    "publisher_id": publisher_id,
                    "event_type": event_type,
                    "payload": payload,
                    **metadata,
                }
            )

        setattr(self, priority, handle)


class Peer:
    """The commands. A `target` holds the arguments of an oslo.messaging Target."""

    def __init__(self, url: str) -> None:
        cfg.CONF([])
        self._rpc = oslo_messaging.get_rpc_transport(cfg.CONF, url)
        self._url = url
        self._serializer = ContextSerializer()
        self._heard: queue.Queue[Json] = queue.Queue()

    def serve(self, target: Json) -> None:
        oslo_messaging.get_rpc_server(
            self._rpc,
            oslo_messaging.Target(**target),
            [RpcEndpoint(self._heard)],
            serializer=self._serializer,
        ).start()

    def send(
        self, how: str, target: Json, context: Json, method: str, args: Json
    ) -> object:
        """Sends a request. `how` is "call" or "cast"."""
        client = oslo_messaging.get_rpc_client(
            self._rpc,
            oslo_messaging.Target(**target),
            serializer=self._serializer,
            timeout=TIMEOUT,
        )
        return getattr(client, how)(RequestContext(**context), method, **args)

    def listen(self, target: Json, pool: str | None) -> None:
        oslo_messaging.get_notification_listener(
            oslo_messaging.get_notification_transport(cfg.CONF, self._url),
            [oslo_messaging.Target(**target)],
            [NotificationEndpoint(self._heard)],
            serializer=self._serializer,
            pool=pool,
        ).start()

    def notify(
        self,
        exchange: str,
        topic: str,
        driver: str,
        priorities: list[str],
        context: Json,
        payload: object,
    ) -> None:
        """Sends the event `thing.<priority>` at each priority."""
        oslo_messaging.set_transport_defaults(exchange)
        notifier = oslo_messaging.Notifier(
            oslo_messaging.get_notification_transport(cfg.CONF, self._url),
            publisher_id="python.peer",
            driver=driver,
            topics=[topic],
            serializer=self._serializer,
        )
        for priority in priorities:
            send = getattr(notifier, priority)
            send(RequestContext(**context), f"thing.{priority}", payload)

    def heard(self) -> Json:
        """The next cast of `note`, or the next notification."""
        return self._heard.get(timeout=TIMEOUT)


def main() -> None:
    peer = Peer(sys.argv[1])
    for line in sys.stdin:
        command = json.loads(line)
        try:
            answer = {"ok": getattr(peer, command.pop("do"))(**command)}
        except Exception as error:  # noqa: BLE001 - the test judges the exception
            answer = {"error": type(error).__name__, "message": str(error)}
        print(json.dumps(answer), flush=True)
    # oslo.messaging's threads would keep the process alive.
    os._exit(0)


if __name__ == "__main__":
    main()
