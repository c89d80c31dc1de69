"""Sign-in through OpenID Connect. django-allauth speaks the protocol; who gets in, and as what, is decided here."""
