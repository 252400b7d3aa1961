//! Which ports a log covers.

use serde_json::json;

use crate::{CLOSED, OPEN, Scene, port_of, to_port};

#[test]
fn a_log_with_a_target_covers_no_other_port_of_its_group() {
    let scene = Scene::new("openvswitch");
    scene.start();
    let [target, other] = &scene.guests();
    scene.create_log(json!({"resource_id": scene.group, "target_id": target.id()}));
    scene.logs(&["DROP", &port_of(target)], || other.probe(target).port(CLOSED).udp());

    // The rule comes after the other port's change, so by its time that has been applied too.
    scene.cloud.update("port", other.id(), json!({"name": "changed"}));
    let rule = scene.allow(&scene.group, "udp", OPEN + 2, json!({}));
    scene.logs(&["ACCEPT", &port_of(target), &rule], || other.probe(target).port(OPEN + 2).udp());
    assert!(!target.probe(other).port(CLOSED).udp());
    scene.logs(&[&port_of(target), &to_port(9)], || other.probe(target).port(9).udp());
    assert_eq!(scene.lines(&[&port_of(other)]), [""; 0]);
}
