//! Takes a new config while running: all of it, or none.

use std::sync::Arc;

use anyhow::{bail, ensure};

use super::{Directory, Gateway};
use crate::config::Config;

impl Gateway {
    /// Takes the outcome of reading the file, so that a file that cannot be read shows in the status too.
    pub fn reload(self: &Arc<Self>, config: anyhow::Result<Config>) {
        let mut last_error = self.reload_error.lock();
        *last_error = config
            .and_then(|config| self.configure(config))
            .err()
            .map(|error| format!("{error:#}"));
        match &*last_error {
            None => tracing::info!("the config has been reloaded"),
            Some(why) => tracing::error!("the new config is refused, and the old one stays: {why}"),
        }
    }

    fn configure(self: &Arc<Self>, config: Config) -> anyhow::Result<()> {
        let old = self.directory();
        config.check_addresses().map_err(anyhow::Error::msg)?;
        if let Some(key) = old.config.needs_restart_for(&config) {
            bail!("{key} cannot change while usher runs; change it back, or restart");
        }
        let may_scale = !config.has_groups() || self.store.is_shared() || self.try_to_control()?;
        ensure!(
            may_scale,
            "it has groups, but another usher is starting and stopping this state's workers"
        );
        config
            .warnings()
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));

        self.accounts.set_configured(&config.keys);
        let new = Arc::new(Directory::new(
            config,
            Some(&old),
            &self.id,
            &self.accounts,
            &self.metrics,
        ));
        self.directory.store(new.clone());
        self.brief_again();
        for member in self.members.all() {
            if !new.endpoints.contains_key(&member.endpoint.name) {
                self.see_off(member, "its endpoint has left the config");
            } else if let Some(relay) = member.relay() {
                relay.set_terms(member.endpoint.settings().terms);
            }
        }
        Ok(())
    }
}
