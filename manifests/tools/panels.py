"""The kinds of Grafana panel that the dashboard is made of."""

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}


def make_panel(kind, title, description, queries, options, defaults):
    """`queries` maps each legend to its expression."""
    instant = kind == "stat"
    targets = [
        {
            "refId": chr(ord("A") + index),
            "datasource": DATASOURCE,
            "expr": expression,
            "legendFormat": legend,
            "instant": instant,
            "range": not instant,
        }
        for index, (legend, expression) in enumerate(queries.items())
    ]
    return {
        "type": kind,
        "title": title,
        "description": description,
        "datasource": DATASOURCE,
        "targets": targets,
        "options": options,
        "fieldConfig": {"defaults": defaults, "overrides": []},
    }


def make_stat_panel(title, description, expression, *, colors=None, legend="", **defaults):
    """`colors` maps the value at which each colour starts to that colour."""
    steps = [{"value": start, "color": color} for start, color in (colors or {0: "text"}).items()]
    steps[0]["value"] = None
    options = {
        "graphMode": "none",
        "colorMode": "value",
        "textMode": "name" if legend else "value",
        "reduceOptions": {"calcs": ["lastNotNull"]},
    }
    defaults["thresholds"] = {"mode": "absolute", "steps": steps}
    return make_panel("stat", title, description, {legend: expression}, options, defaults)


def make_time_series_panel(
    title, description, queries, *, unit="short", calc="lastNotNull", **custom
):
    options = {
        "legend": {
            "showLegend": True,
            "displayMode": "table",
            "placement": "right",
            "calcs": [calc],
        },
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    custom = {"fillOpacity": 15, "showPoints": "auto", **custom}
    defaults = {"unit": unit, "min": 0, "noValue": "None", "custom": custom}
    return make_panel("timeseries", title, description, queries, options, defaults)


def make_stacked_panel(title, description, queries, **settings):
    return make_time_series_panel(
        title, description, queries, stacking={"mode": "normal"}, **settings
    )


def make_bar_panel(title, description, counts, *labels):
    legend = " ".join(f"{{{{{label}}}}}" for label in labels)
    queries = {legend: f"sum by ({', '.join(labels)}) ({counts})"}
    panel = make_stacked_panel(
        title, description, queries, calc="sum", drawStyle="bars", fillOpacity=80
    )
    return panel | {"interval": "1m", "maxDataPoints": 120}
