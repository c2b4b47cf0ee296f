%% @private
-module(tinymq_sup).
-behaviour(supervisor).

-export([start_link/0, init/1]).

-spec start_link() -> supervisor:startlink_ret().
start_link() -> supervisor:start_link({local, ?MODULE}, ?MODULE, []).

%% A helper holds no state, so restarting one often is better than giving up on every subscription.
-spec init([] | relay) -> {ok, {supervisor:sup_flags(), [supervisor:child_spec()]}}.
init([]) ->
    Helpers = [#{id => Lane, start => {tinymq_helper, start_link, [Lane]}} || Lane <- [local, remote]],
    Relay = #{id => relay, type => supervisor, start => {supervisor, start_link, [?MODULE, relay]}},
    {ok, {#{intensity => 1000, period => 1}, Helpers ++ [Relay]}};
%% A new scope knows no members, so the relay must start again and join it.
init(relay) ->
    Children = [#{id => pg, start => {pg, start_link, [tinymq_relay:scope()]}}, #{id => relay, start => {tinymq_relay, start_link, []}}],
    {ok, {#{strategy => rest_for_one, intensity => 1000, period => 1}, Children}}.
