//! The version, the settings, and what this host has to offer.

use std::env;
use std::fmt::{self, Display};

use photon::internals::{
    Finding, Obstacle, Settings, SetupError, VARIABLES, Variable, WIRE_VERSION,
};
use serde_json::{Value, json};

use crate::{Document, VERSION};

/// What `photon_init` would find here.
pub struct Host {
    /// Whether it would accept the settings.
    pub validity: Result<(), SetupError>,
    findings: Vec<Finding>,
}

impl Host {
    pub fn survey() -> Self {
        let (settings, validity) = Settings::from_env();
        Self { validity, findings: photon::internals::survey(&settings) }
    }
}

/// What may be shown of the variable's value, if it has one.
pub fn value(variable: &Variable) -> Option<String> {
    match env::var_os(variable.name)?.to_string_lossy().trim() {
        "" => None,
        _ if variable.is_secret() => Some("(hidden)".into()),
        text => Some(text.into()),
    }
}

/// The help without the manual's markup.
fn help(variable: &Variable) -> String {
    variable.help.replace('`', "")
}

impl Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "Photon {VERSION}, wire protocol {WIRE_VERSION}\n\nSettings")?;
        for variable @ Variable { name, default, .. } in VARIABLES {
            match value(variable) {
                Some(value) => writeln!(out, "  {name} = {value}; default: {default}")?,
                None => writeln!(out, "  {name} is not set; default: {default}")?,
            }
            writeln!(out, "      {}", help(variable))?;
        }
        writeln!(out, "\nTransports")?;
        // Devices that share an obstacle have it explained once, after the last of them.
        for alike in self.findings.chunk_by(|a, b| a.kind == b.kind && a.obstacle == b.obstacle) {
            for Finding { kind, device, obstacle, .. } in alike {
                let state = if obstacle.is_none() { "usable" } else { "not usable" };
                let line = format!("  {kind:8}{state:12}{}", device.as_deref().unwrap_or_default());
                writeln!(out, "{}", line.trim_end())?;
            }
            if let Some(Obstacle { why, remedy }) = &alike[0].obstacle {
                writeln!(out, "      why:    {why}\n      remedy: {remedy}")?;
            }
        }
        Ok(())
    }
}

impl Document for Host {
    fn to_json(&self) -> Value {
        let setting = |variable: &Variable| {
            json!({
                "name": variable.name,
                "value": value(variable),
                "default": variable.default,
                "help": help(variable),
            })
        };
        let transport = |Finding { kind, device, obstacle, .. }: &Finding| {
            json!({
                "name": kind.to_string(),
                "device": device,
                "usable": obstacle.is_none(),
                "why": obstacle.as_ref().map(|obstacle| &obstacle.why),
                "remedy": obstacle.as_ref().map(|obstacle| &obstacle.remedy),
            })
        };
        json!({
            "version": VERSION,
            "wire_version": WIRE_VERSION,
            "settings": VARIABLES.iter().map(setting).collect::<Value>(),
            "error": self.validity.as_ref().err().map(|error| &error.0),
            "transports": self.findings.iter().map(transport).collect::<Value>(),
        })
    }
}
