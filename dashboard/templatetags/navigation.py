from django import template

from dashboard.navigation import Navigation, navigation_for

register = template.Library()


@register.simple_tag(takes_context=True)
def navigation(context: template.Context) -> Navigation:
    request = context["request"]
    role = getattr(request.user, "role", "")  # the API reference also opens with a token, and so with no user
    return navigation_for(role, request.path, request.resolver_match.view_name)
