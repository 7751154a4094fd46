"""pca-gpu doctor"""

from typer import Exit

from pca_gpu.cli.terminal import say, show_facts


def doctor() -> None:
    """Check the installation and each GPU."""
    from pca_gpu.doctor import examine

    findings = examine()
    facts = []
    for finding in findings:
        fault = "FAILED" if finding.essential else "absent"
        verdict = "ok" if finding.ok else fault
        facts.append((f"{verdict:<6}  {finding.subject}", finding.detail))
        if not finding.ok:
            facts += [("", line) for line in finding.remedy.splitlines()]
    show_facts(facts)
    say()
    if failed := [finding.subject for finding in findings if finding.essential and not finding.ok]:
        say(f"pca_gpu does not work properly here: {', '.join(failed)} failed.")
        raise Exit(1)
    say("pca_gpu works here.")
