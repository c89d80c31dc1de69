from collections.abc import Callable

from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest

CONTENT_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"


def response_policy(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    def handle(request: HttpRequest) -> HttpResponse:
        if "%00" in request.META.get("QUERY_STRING", ""):  # PostgreSQL cannot even compare such text
            return HttpResponseBadRequest("The address holds a NUL character.", content_type="text/plain")
        response = get_response(request)
        response.setdefault("Content-Security-Policy", CONTENT_POLICY)
        # A page and its fragment share an address, so a cached one could be shown in place of the other.
        response.setdefault("Cache-Control", "no-store")
        return response

    return handle
