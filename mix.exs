# Makes this repository a git dependency for mix. The application is in bindings/erlang.
defmodule Mix.Tasks.Compile.TinymqNif do
  use Mix.Task.Compiler

  @impl true
  def run(_arguments) do
    case System.cmd("make", ["nif"], stderr_to_stdout: true) do
      {_, 0} -> Mix.Project.build_structure()
      {output, _} -> Mix.raise("tinymq needs Rust and make to build:\n" <> output)
    end

    {:ok, []}
  end
end

defmodule Tinymq.MixProject do
  use Mix.Project

  {:ok, [{:application, :tinymq, properties}]} =
    :file.consult(Path.join(__DIR__, "bindings/erlang/src/tinymq.app.src"))

  @properties properties

  def project do
    [
      app: :tinymq,
      version: to_string(@properties[:vsn]),
      language: :erlang,
      compilers: [:tinymq_nif, :erlang, :app],
      erlc_paths: ["bindings/erlang/src"]
    ]
  end

  def application, do: Keyword.take(@properties, [:mod, :env, :registered])
end
