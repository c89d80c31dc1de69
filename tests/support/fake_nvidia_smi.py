"""A stand-in for nvidia-smi, and composed reports for it to print."""

import shlex


def install(folder, xml_bytes, *, status=0, stderr=""):
    """Writes `folder/nvidia-smi`, which answers only `-q -x`. Call it again to change the answer."""
    folder.mkdir(parents=True, exist_ok=True)
    report, program = folder / "nvidia-smi.xml", folder / "nvidia-smi"
    script = f"""#!/bin/sh
[ "$#:$*" = "2:-q -x" ] || exit 2
cat {shlex.quote(str(report))}
printf %s {shlex.quote(stderr)} >&2
exit {status}
"""
    for path, content in ((report, xml_bytes), (program, script.encode())):
        draft = folder / "draft"  # renamed into place, since a poll may be running
        draft.write_bytes(content)
        draft.chmod(0o755)
        draft.replace(path)
    return program


def process(pid, name="python", kind="C"):
    return f"<process_info><pid>{pid}</pid><type>{kind}</type><process_name>{name}</process_name></process_info>"


def card(bus=1, processes="", *, util="50 %", more=""):
    return f"""<gpu id="00000000:{bus:02X}:00.0">
<product_name>Tesla T4</product_name><uuid>GPU-{bus}</uuid>
<fb_memory_usage><total>15360 MiB</total><used>1000 MiB</used></fb_memory_usage>
<utilization><gpu_util>{util}</gpu_util></utilization>
<temperature><gpu_temp>40 C</gpu_temp></temperature>
<power_readings><power_draw>30.50 W</power_draw></power_readings>
{more}<processes>{processes}</processes>
</gpu>"""


def report(*cards):
    head = '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">\n'
    return f"{head}<nvidia_smi_log><driver_version>570.1</driver_version>{''.join(cards)}</nvidia_smi_log>\n".encode()
