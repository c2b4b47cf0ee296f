%% @private
%% The engine lives as long as the application, so no process's crash loses what it holds.
-module(tinymq_app).
-behaviour(application).

-export([start/2, stop/1, milliseconds/1]).

-spec start(application:start_type(), term()) -> {ok, pid()} | {error, term()}.
start(_Type, _Arguments) ->
    Keys = [max_age, max_memory, max_message, max_name, max_pattern, persistent],
    Settings = [{Key, application:get_env(tinymq, Key, undefined)} || Key <- Keys],
    case lists:dropwhile(fun is_valid/1, Settings) of
        [] -> start_engine([Value || {_, Value} <- Settings]);
        [Invalid | _] -> {error, {bad_environment, Invalid}}
    end.

-spec stop(term()) -> ok.
stop(_State) -> tinymq_nif:stop().

-spec milliseconds(term()) -> non_neg_integer().
milliseconds(Seconds) when is_number(Seconds), Seconds >= 0 -> round(min(Seconds, 1 bsl 40) * 1000);
milliseconds(_) -> error(badarg).

-spec is_valid({atom(), term()}) -> boolean().
is_valid({max_age, Seconds}) -> is_number(Seconds) andalso Seconds >= 0;
is_valid({persistent, Flag}) -> is_boolean(Flag);
is_valid({_, Bytes}) -> is_integer(Bytes) andalso Bytes >= 0 andalso Bytes < 1 bsl 62.

-spec start_engine([term()]) -> {ok, pid()} | {error, term()}.
start_engine([MaxAge, MaxMemory, MaxMessage, MaxName, MaxPattern, _Persistent]) ->
    case tinymq_nif:start(milliseconds(MaxAge), MaxMemory, MaxMessage, MaxName, MaxPattern) of
        ok -> {ok, _} = tinymq_sup:start_link();
        Failure -> Failure
    end.
