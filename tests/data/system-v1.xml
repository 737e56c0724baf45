<?xml version="1.0" ?>
<System openmmVersion="8.6.1" type="System" version="1">
	<PeriodicBoxVectors>
		<A x="2" y="0" z="0"/>
		<B x="0" y="2" z="0"/>
		<C x="0" y="0" z="2"/>
	</PeriodicBoxVectors>
	<Particles>
		<Particle mass="12"/>
		<Particle mass="12"/>
		<Particle mass="12"/>
	</Particles>
	<Constraints/>
	<Forces>
		<Force embedModel="1" forceGroup="3" name="kept" operator="saved::v1" type="TorchOpForce" usesPeriodic="1" version="1">
			<Particles>
				<Particle index="2"/>
				<Particle index="0"/>
			</Particles>
			<GlobalParameters>
				<Parameter default=".25" name="k"/>
			</GlobalParameters>
			<EnergyParameterDerivatives>
				<Parameter name="k"/>
			</EnergyParameterDerivatives>
			<Model bytecode="0" compile="auto" cudaGraph="auto" cutoff="" data="eAG9VltvG0UUHpP4QhJya2hSp7IQQpWRwF07sZO0gkRW5Qe2FNPCC0IMY+/Yu8p6N92dTVRQJRBKCdKgCnVAPPETeEKiD/DEH4B3HpAQDzzRfwBn9uZdO24ECEYan7l953wz57Juq1PTCBUKaKwtomVEnK5uHNLLGmGkcrBvtprz6K1U+yD7+W+gQDZeZDacr1hWZWBrnkndSte2GDEs6gg+c4ve9qjFDGKKB+L5D8VdUeYF5sC2YfXFCZ/FB8QhA8qo48ImL+CO1+uFk3Vs2RY+gJnhMtAS7WGXMnFf8HO4Q7r7R8TR8IFDsW7b+67gs13bNGmXGbYlZ685GnWods3oMknhpuALQ1gA0Rfk8nlsuLjnmWZ6W9zg87hnO76Z5PliehUfGUzHkk3fFYHGiyMniHlE7ri4S4CfFp5Zjs8MrxCgS+M7p9hYwi4jjGIN7he+QAB/OrkxqruITZtojzuxPn7CdtMWCjj0uO/VjCL42lgs9EzCwHWC51vhKAoDPXui5+4KvQB95r7Q53za+lIgzt3QV4LR+UCsBaIYiIuBKAXimUA8G4jnAnEJoulJeBuHwdsMhIp4nlqaP37lT2heh2eqgq+PUSYQOodEho/g028QS48j93+gLFnVBF8dY2VCQhHIqNz1YDDyjGWeO6JGX2eCzwVY7DHDhARYxg7teIYJORJlGlxIfzuxAQ5ybQcf1mCjXOZ5FzSQPhU866sS/Klrttcx6a1w/YHg0ttT3QNPqDkmXleRmlFz92CiZu6JT3wHMHFTnPijj2HEpzsGgbx4R3+3XNaJrsnH13tqJkQfCzVzfCrS+08jZNawcI8S5jnUBfp8zvZYYiHjdTyvU2mr+cLXl7579REUPdnbE+vnKpqN62cFqsaAMHwoC5httZr5qIxWpcJv//j5owxUUNknKyyiraHC0DGYmEbfGkBFbDU3Ip2pAn3GpLEpCewe3f79CTAu+2QCS2g3JtC5w6gt62mrefWf2I1omQZjJpUcjl/69UIO7Ms+mcM8ejnmIL9Kl5VW88q/IADGoD3aDSTaC2QhlIuhXAnl2p5k+uP3FwYKHJT9cUxX0kyrrebiGFNQAe2XXan3YebKp/JDLPtkvQvoaqw3jqetMcXRA58hN2ak5Z++6r95tv9LqBZbrviP71IHvufGe36NxIbWalb+JhGl3qhWle16baNR3WlsKfXazqaibCp1ZbO2XVcaG/XtRm2nui1ZXn9//ZsyvI3sbTUjCcf/XJI5uSg3Um30f8woOpmAqynkXhYN75zO4lElySQqppR8llQylrmjepKJsJTSswy5EV0lTsBReDI651PwLxLwIHdGsckITGP38kPTPhYKV9oDyRhaSNn9MoENI3YUnHRtKQVehmyI7nx60LXVXO6FEFOaejFGyzSSLZKzfsAg9DBcABwQQ+iHGfkbVd+srD+AKSB5Pjj7FzZnExQ=" device="" dtype="" energyOffset="-100.0" energyUnit="4.184" lengthUnit="0.1" positional="0" python="3.11" sha256="9c0e9a4362061bc2b75905fbdacc6dc4586a87b787f631059db2767fef584060" size="2853" torch="2.13.0+cpu"/>
		</Force>
	</Forces>
</System>
