"""A real SMTP server on loopback."""

from email import message_from_bytes, policy

from aiosmtpd.controller import Controller

from tests.support.ports import free_port


class MailServer:
    def __init__(self, **options):
        self.messages = []
        self.refusal = ""  # an SMTP reply to each recipient, as in "450 Try later"
        self.port = free_port()
        self.url = f"smtp://127.0.0.1:{self.port}"
        self.controller = Controller(self, hostname="127.0.0.1", port=self.port, ready_timeout=30, **options)
        self.controller.start()

    async def handle_RCPT(self, server, session, envelope, address, options):
        if not self.refusal:
            envelope.rcpt_tos.append(address)
        return self.refusal or "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(message_from_bytes(envelope.content.replace(b"\r\n", b"\n"), policy=policy.default))
        return "250 OK"

    def subjects(self, name):
        """Of what NAME@example.org has received."""
        theirs = [message for message in self.messages if message["To"] == f"{name}@example.org"]
        return [message["Subject"].removeprefix("[gpudeck] ") for message in theirs]

    def close(self):
        self.controller.stop()
