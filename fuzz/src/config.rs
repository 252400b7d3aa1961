//! Configuration files, through to both agents' settings, and `transport_url`.

use std::path::Path;

use agent_rpc::TransportUrl;
use agent_rpc::fuzzing::passwords;
use agent_runtime::{Args, Config, ConfigError, Program};

/// Either agent gives settings or one line of error, whichever way the file's lines end.
pub(crate) fn files(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let read = |bytes: &[u8]| {
        std::fs::write(folder.path().join("input"), bytes).unwrap();
        // One agent at a time halves the cost of an input.
        if input.starts_with(b"# dhcp") {
            let config = load(&neutron_dhcp_agent::PROGRAM, folder.path())?;
            neutron_dhcp_agent::Settings::read(&config).map(|settings| format!("{settings:?}"))
        } else {
            let config = load(&neutron_ovs_agent::PROGRAM, folder.path())?;
            neutron_ovs_agent::Settings::read(&config).map(|settings| format!("{settings:?}"))
        }
    };
    let outcome = read(input).inspect_err(|error| crate::assert_one_line(error));
    if let Ok(text) = str::from_utf8(input)
        && !text.contains('\r')
    {
        assert_eq!(read(text.replace('\n', "\r\n").as_bytes()), outcome);
    }
    outcome.is_ok()
}

/// The environment beats the file. It pins each option that would have a file read or a name
/// looked up, the URL among them, since its query can set others.
fn load(program: &Program, folder: &Path) -> Result<Config, ConfigError> {
    let absent = folder.join("absent").display().to_string();
    let pinned = [
        ("OS_DEFAULT__TRANSPORT_URL", "rabbit://"),
        ("OS_OSLO_MESSAGING_RABBIT__SSL", "false"),
        ("OS_OVS__RESOURCE_PROVIDER_DEFAULT_HYPERVISOR", "here"),
        ("OS_OVS__SSL_CA_CERT_FILE", absent.as_str()),
        ("OS_OVS__SSL_CERT_FILE", absent.as_str()),
        ("OS_OVS__SSL_KEY_FILE", absent.as_str()),
    ];
    // Naming a file and a folder keeps the default ones from being read.
    let args = Args::default().config_file(folder.join("input")).config_dir(folder);
    let pinned = pinned.map(|(name, value)| (name.to_owned(), value.to_owned()));
    let config = Config::load_with_environment(program, &args, pinned)?;
    drop(config.warnings());
    agent_runtime::fuzzing::log_line(&config)?;
    Ok(config)
}

/// Reads the input as a URL, and as a password, which must arrive whole and never be shown.
pub(crate) fn transport_url(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let encode = |byte: u8| match byte {
        b'%' | b',' | b'/' | b'?' | b'#' | 0x80.. => format!("%{byte:02x}"),
        _ => char::from(byte).into(),
    };
    let encoded: String = text.bytes().map(encode).collect();
    let url: TransportUrl = format!("rabbit://user:x{encoded}@host/v").parse().unwrap();
    assert_eq!(format!("{url} {url:?}"), "rabbit://host:5672/v rabbit://host:5672/v");
    assert_eq!(passwords(url), Ok(vec![format!("x{text}")]));

    text.parse().and_then(passwords).is_ok()
}
