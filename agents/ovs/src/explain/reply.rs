//! Weighs the judge's account against the switch's word, and writes the answer. Pure.

use std::collections::BTreeSet;

use agent_runtime::OneLine;
use agent_runtime::admin::Reply;
use net_support::Gather;
use serde_json::json;

use super::judge::{Account, Step, Verdict, rule_text};
use super::trace::Traced;

pub(super) fn compose(account: Account, traced: &[Traced], mut differences: Vec<String>) -> Reply {
    let (disputes, others): (Vec<_>, Vec<_>) =
        traced.iter().partition(|traced| traced.agrees == Some(false));
    differences.extend(disputes.iter().map(|traced| traced.summary.clone()));
    let (verdict, stage) = match account.verdict() {
        Verdict::Allow if differences.is_empty() => ("allow", None),
        Verdict::Drop(stage) if !traced.iter().any(|it| it.leaks) => ("drop", Some(stage.name())),
        _ => ("unknown", None),
    };

    // A rule that let the packet part of the way did not decide a drop.
    let deciding = |step: &Step| if stage.is_some() { Vec::new() } else { step.rules.clone() };
    let rules: Vec<_> = account.steps.iter().flat_map(deciding).collect();
    let (mut path, mut lines) = (vec![account.title.clone()], vec![account.title.clone()]);
    for step in &account.steps {
        let by = deciding(step).into_iter().map(|rule| {
            format!("by rule {} of group {}: {}", rule.id, rule.group, rule_text(&rule))
        });
        let details: Vec<_> = by.chain(step.details.iter().cloned()).collect();
        lines.push(step.text.clone());
        lines.extend(details.iter().map(|detail| format!("  {detail}")));
        path.push([vec![step.text.clone()], details].concat().join("; "));
    }
    lines.extend(others.iter().map(|traced| traced.summary.clone()));
    lines.extend(account.unseen.iter().map(|what| format!("not seen from here: {what}")));
    lines.extend(differences.iter().map(|what| format!("warning: {what}")));
    let at = stage.map(|stage| format!(", at the {stage} stage")).unwrap_or_default();
    lines.push(format!("verdict: {verdict}{at}"));

    let traces = traced.iter();
    let traces =
        traces.map(|it| json!({"agrees": it.agrees, "summary": it.summary, "text": it.text}));
    let denials = account.denials.iter().filter(|_| stage.is_some());
    let denials = denials.map(|(port, groups)| json!({"port": port, "security_groups": groups}));
    let json = json!({
        "verdict": verdict,
        "stage": stage,
        "rules": rules.iter().map(|rule| rule.id).gather::<BTreeSet<_>>(),
        "security_groups": rules.iter().map(|rule| rule.group).gather::<BTreeSet<_>>(),
        "denied_by": denials.collect::<Vec<_>>(),
        "path": path,
        "unseen": account.unseen,
        "differences": differences,
        "traces": traces.collect::<Vec<_>>(),
    });
    Reply::new(lines.iter().map(|line| format!("{}\n", OneLine(line))).collect::<String>(), json)
}
