"""`packcall keygen`."""

from __future__ import annotations

import click

from packcall import rpc


@click.command()
@click.argument("file", default="packcall.pem")
def keygen(file: str) -> None:
    """Write new credentials to FILE, by default packcall.pem, for a server and its clients.

    Whoever has a copy can run code on every server that uses it, and nobody else can. It never
    expires. To shut someone out, make a new file and restart the servers with that.

    \b
    Example:
      packcall keygen lab.pem
      scp -p lab.pem board:
      ssh -t board packcall server --host 0.0.0.0 --credentials lab.pem
      packcall bench model.tflite --on board:9090 --credentials lab.pem
    """
    rpc.keygen(file)
    click.echo(
        f"Wrote {click.format_filename(file)}. Keep it secret, and copy it to each board and "
        "client.\nPass it with --credentials, or set PACKCALL_CREDENTIALS to its path."
    )
