//! Ties a clap argument to a field of a plain struct.
//!
//! A flag's variable follows from its name: `--max-lag` is `TMQ_MAX_LAG`. The field's type says whether
//! the flag may be repeated, and the struct's `Default` gives the default that the help shows.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};

/// A kind of value, such as a size or a path.
pub(super) struct Kind<V> {
    /// Gives an argument the placeholder for its help, and a parser that yields `V`.
    pub(super) describe: fn(Arg) -> Arg,
    /// Writes a default for the help.
    pub(super) format: Option<fn(&V) -> String>,
}

/// A field that holds one `V`, an optional one, or a list.
pub(super) trait Field<V> {
    fn describe(&self, arg: Arg, _kind: &Kind<V>) -> Arg {
        arg
    }

    fn add(&mut self, value: V);
}

impl<V> Field<V> for V {
    fn describe(&self, arg: Arg, kind: &Kind<V>) -> Arg {
        arg.default_values(kind.format.map(|format| format(self)))
    }

    fn add(&mut self, value: V) {
        *self = value;
    }
}

impl<V> Field<V> for Option<V> {
    fn add(&mut self, value: V) {
        *self = Some(value);
    }
}

impl<V> Field<V> for Vec<V> {
    fn describe(&self, arg: Arg, _kind: &Kind<V>) -> Arg {
        arg.action(ArgAction::Append).value_delimiter(',')
    }

    fn add(&mut self, value: V) {
        self.push(value);
    }
}

type Setter<T> = Box<dyn Fn(&mut T, &ArgMatches)>;

/// A flag that sets a field of `T`.
pub(super) struct Flag<T> {
    pub(super) arg: Arg,
    set: Setter<T>,
}

impl<T: Default + 'static> Flag<T> {
    pub(super) fn new<V: Clone + Send + Sync + 'static, F: Field<V> + 'static>(
        name: &'static str,
        kind: Kind<V>,
        field: fn(&mut T) -> &mut F,
    ) -> Self {
        let arg = Arg::new(name).long(name).env(format!("TMQ_{}", name.to_uppercase().replace('-', "_")));
        let arg = F::describe(field(&mut T::default()), (kind.describe)(arg), &kind);
        let set = move |options: &mut T, matches: &ArgMatches| {
            if matches.value_source(name) != Some(ValueSource::DefaultValue) {
                matches
                    .get_many::<V>(name)
                    .into_iter()
                    .flatten()
                    .for_each(|value| F::add(field(options), value.clone()));
            }
        };
        Self { arg, set: Box::new(set) }
    }

    pub(super) fn help(self, text: &'static str) -> Self {
        Self { arg: self.arg.help(text), ..self }
    }

    /// Refuses this flag unless the flag `other` is given too.
    pub(super) fn requires(self, other: &'static str) -> Self {
        Self { arg: self.arg.requires(other), ..self }
    }

    /// Replaces the kind's placeholder in the help.
    pub(super) fn value_name(self, name: &'static str) -> Self {
        Self { arg: self.arg.value_name(name), ..self }
    }

    pub(super) fn under(self, heading: &'static str) -> Self {
        Self { arg: self.arg.help_heading(heading), ..self }
    }

    /// Sets the field, if the flag or its variable was given.
    pub(super) fn apply(&self, options: &mut T, matches: &ArgMatches) {
        (self.set)(options, matches);
    }
}

/// Lets a clap command flatten `$options`, whose flags the function `$flags` lists.
macro_rules! impl_args {
    ($options:ty, $flags:ident) => {
        impl clap::Args for $options {
            fn augment_args(command: clap::Command) -> clap::Command {
                command.args($flags().map(|flag| flag.arg))
            }

            fn augment_args_for_update(command: clap::Command) -> clap::Command {
                Self::augment_args(command)
            }
        }

        impl clap::FromArgMatches for $options {
            fn from_arg_matches(matches: &clap::ArgMatches) -> Result<Self, clap::Error> {
                let mut options = Self::default();
                options.update_from_arg_matches(matches).map(|()| options)
            }

            fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> Result<(), clap::Error> {
                $flags().for_each(|flag| flag.apply(self, matches));
                Ok(())
            }
        }
    };
}
pub(super) use impl_args;

/// Takes an empty variable for an empty list. An empty secret is still an error.
pub fn ignore_empty_lists(command: Command) -> Command {
    command.mut_args(|flag| {
        let is_empty = flag
            .get_env()
            .and_then(std::env::var_os)
            .is_some_and(|value| value.as_encoded_bytes().trim_ascii().is_empty());
        if is_empty && flag.get_value_delimiter().is_some() { flag.env(None) } else { flag }
    })
}
