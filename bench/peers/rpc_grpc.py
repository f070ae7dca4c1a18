"""The same jobs in grpcio, with plain bytes for messages. As a program, it is the server."""

from concurrent.futures import ThreadPoolExecutor

import grpc

OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


class Client:
    def __init__(self, port):
        self.channel = grpc.insecure_channel(f"127.0.0.1:{port}", OPTIONS)
        self._send = self.channel.unary_unary("/bench/send")
        self._fetch = self.channel.unary_unary("/bench/fetch")

    def call(self):
        self._send(b"")

    def send(self, array):
        self._send(array.tobytes())

    def fetch(self, size):
        return self._fetch(b"%d" % size)


def serve():
    memory = b"\1" * (64 << 20)
    methods = {"send": lambda data, _: b"", "fetch": lambda size, _: memory[: int(size)]}
    handlers = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
    service = grpc.method_handlers_generic_handler("bench", handlers)
    server = grpc.server(ThreadPoolExecutor(1), [service], options=OPTIONS)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    serve()
