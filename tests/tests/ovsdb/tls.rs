//! `ssl:` endpoints, with certificates from Open vSwitch's own `ovs-pki`.

use ovs_lib::ovsdb::{Client, Error, Tls, Transaction};

use crate::{connect, patient, unavailable_because, with_switch};

const SERVERS_CA: &str = "pki/switchca/cacert.pem";
const CLIENTS_CA: &str = "pki/controllerca/cacert.pem";

#[test]
fn each_side_accepts_only_the_others_authority() {
    with_switch(async |switch, _| {
        let dir = switch.dir();
        switch.sh(&format!(
            "cd {0}
             pki() {{ ovs-pki --batch --dir={0}/pki --log={0}/pki.log \"$@\"; }}
             pki init
             pki req+sign server switch
             pki req+sign client controller
             ovsdb-tool create tls.db",
            dir.display()
        ));
        switch.start(
            "tls-server",
            &format!(
                "ovsdb-server {0}/tls.db --remote=pssl:6642:127.0.0.1 --ca-cert={0}/{1} \
                 --private-key={0}/server-privkey.pem --certificate={0}/server-cert.pem",
                dir.display(),
                CLIENTS_CA,
            ),
        );
        let endpoint = || "ssl:127.0.0.1:6642".parse().unwrap();
        let load = |key: &str, certificate: &str, ca: &str| {
            Tls::load(&dir.join(key), &dir.join(certificate), &dir.join(ca))
        };
        let options = |name: &str, ca| {
            let tls = load(&format!("{name}-privkey.pem"), &format!("{name}-cert.pem"), ca);
            patient().tls(tls.unwrap())
        };

        let client = connect(endpoint(), options("client", SERVERS_CA)).await;
        let mut large = Transaction::new();
        large.comment(&"x".repeat(1 << 20));
        client.transact(large).await.unwrap();

        for (options, cause) in [
            (options("client", CLIENTS_CA), "invalid peer certificate"),
            (options("server", SERVERS_CA), "UnknownCA"),
            (patient(), "needs a key"),
        ] {
            unavailable_because(&Client::with_options(endpoint(), options), cause).await;
        }

        for (key, certificate, ca, culprit) in [
            ("absent.pem", "client-cert.pem", SERVERS_CA, "absent.pem"),
            ("server-privkey.pem", "client-cert.pem", SERVERS_CA, "server-privkey.pem"),
            ("client-privkey.pem", "client-req.pem", SERVERS_CA, "client-req.pem"),
            ("client-privkey.pem", "client-cert.pem", "pki.log", "pki.log"),
        ] {
            let error = load(key, certificate, ca).unwrap_err();
            assert!(
                matches!(&error, Error::Tls { file, .. } if file.ends_with(culprit)),
                "{error}"
            );
        }
    });
}
